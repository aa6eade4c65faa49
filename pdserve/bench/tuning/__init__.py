"""The search for the layout with the highest sustainable goodput per GPU."""
