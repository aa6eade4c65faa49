"""Where a batch runs: on a server, on a deployment made for it, or on replicas across Ray."""
