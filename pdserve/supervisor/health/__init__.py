"""Finds out whether workers and KV paths work, and reports it as events."""
