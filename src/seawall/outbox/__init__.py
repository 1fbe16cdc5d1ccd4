"""Invalidation that survives a crash: names go into a table with the data, and a relay takes them to the cache."""
