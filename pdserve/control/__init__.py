"""Every decision about a deployment, as `reduce(state, message, now)` and `reconcile(state, now)`.

Nothing here opens a socket, writes a file or reads a clock.
"""
