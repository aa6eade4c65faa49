"""Child processes: their description, their keepers, and the trees beneath them."""
