"""HTTP/1.1, towards clients and towards workers. It knows nothing of what is served."""
