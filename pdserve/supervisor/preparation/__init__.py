"""What comes before a worker's first start: preflight, and its model's files."""
