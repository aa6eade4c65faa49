"""SGLang: its command line, its HTTP API and its logs."""
