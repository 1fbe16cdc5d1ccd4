"""The Redis client, its topologies, and the protocol's scripts."""
