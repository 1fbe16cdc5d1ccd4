"""What stands between callers and the source."""
