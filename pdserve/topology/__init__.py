"""What should run: frozen values, and the one set of rules that makes them."""
