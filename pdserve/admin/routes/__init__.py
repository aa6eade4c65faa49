"""Every route of the admin API, a file for each group."""
