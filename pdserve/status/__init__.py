"""What a deployment reports of itself, as plain values."""
