"""Measures a server under load, compares layouts, and searches for the best one."""
