"""A supervisor with its admin API, as a thread or a process, and the way to reach one."""
