"""Programs and plugins that run inside a child process.

The supervisor names these on a command line and never imports them.
"""
