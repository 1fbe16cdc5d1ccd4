"""Arguments and contexts as names."""
