"""The way of a call and of an invalidation. It does no I/O, and alone writes its state."""
