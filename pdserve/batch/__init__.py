"""Batch completions: a file in, a file out, and exactly one result for each row."""
