"""A file for each command: from its options to a result and its files."""
