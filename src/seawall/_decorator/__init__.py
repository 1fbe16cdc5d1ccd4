"""Cached functions and methods: their signatures, their helpers and the fast paths."""
