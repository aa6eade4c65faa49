"""The ids of a deployment's processes that are not workers."""

ROUTER = "router"
GATEWAY = "gateway"
FRONTS = (ROUTER, GATEWAY)  # they stand before the workers
