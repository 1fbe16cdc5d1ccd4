"""The two drivers, the threads, and the assembly of a cache in one process."""
