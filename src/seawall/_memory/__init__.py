"""What stands in for Redis on `memory://`."""
