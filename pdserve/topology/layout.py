"""Only until router/command.py imports this from `model`."""

from pdserve.topology.model import worker_host as worker_host
