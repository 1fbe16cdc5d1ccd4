"""Seawall for Django: an app that invalidates after commits, and a cache backend."""
