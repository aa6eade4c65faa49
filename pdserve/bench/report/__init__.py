"""Results for the terminal, for files and as a web page."""
