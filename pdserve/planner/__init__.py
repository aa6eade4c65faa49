"""How a model can run on a host: the layouts that fit, best first."""
