"""The ids of a deployment's processes that are not workers."""

ROUTER = "router"
GATEWAY = "gateway"
SUPERVISOR = "supervisor"
FRONTS = (ROUTER, GATEWAY)  # they stand before the workers
