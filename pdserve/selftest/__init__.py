"""`pdserve selftest`: takes each transfer backend through a deployment's whole life on this host."""
