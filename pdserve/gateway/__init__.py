"""The process on the public port. It answers for each request until it has ended."""
