"""What the workers and the router measure: for Prometheus, and as live figures."""
