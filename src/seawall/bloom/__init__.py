"""Bloom filters, which keep calls for ids that do not exist from Redis and the source."""

from seawall.bloom.api import Bloom

__all__ = ["Bloom"]
