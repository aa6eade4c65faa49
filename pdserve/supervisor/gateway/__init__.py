"""The supervisor's side of the gateway: its socket, its document, and its reports."""
