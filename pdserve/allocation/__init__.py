"""A topology and a host give a frozen `Allocation`: GPUs, ports and exact commands."""
