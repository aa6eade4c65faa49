"""The admin API: its routes, its guard, its server and its client."""
