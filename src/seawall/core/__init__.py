"""The logic of the cache. Nothing here does I/O or imports another part of Seawall."""
