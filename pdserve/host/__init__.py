"""This machine: processes, ports, files and GPUs."""
