"""`sglang-router` and `smg`, behind one command line and one client."""
