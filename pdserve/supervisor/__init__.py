"""Runs a deployment. `reconcile` decides, `loop` acts, and docs/architecture.md has the map."""
