"""The catalogue of faults, and finding the root cause in logs."""
