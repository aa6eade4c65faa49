"""Carries out the actions of `control`, and reports what happens as events."""
