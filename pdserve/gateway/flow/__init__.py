"""Which request goes next, and to which workers. Pure: the caller gives the time."""
