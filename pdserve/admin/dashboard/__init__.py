"""The page on the admin port: its files, its routes, and signing in to it."""
