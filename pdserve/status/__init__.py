"""What a deployment reports, and what its processes tell one another."""
