"""Seeing, switching and tuning a cache in production."""
