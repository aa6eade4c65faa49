"""What to send and when. Pure, and a function of the seed."""
