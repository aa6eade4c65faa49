"""Starts, watches and ends the processes that `control` asks for."""
