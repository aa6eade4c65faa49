"""A stand-in for an SGLang worker, for tests of faults and scale. It runs no model."""
