"""`pdserve selftest`: takes each transfer backend through the whole life of a deployment."""
