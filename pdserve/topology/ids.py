"""The ids of a deployment's processes that are not workers."""

ROUTER = "router"
