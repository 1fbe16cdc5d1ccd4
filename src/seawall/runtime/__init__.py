"""Sockets, threads and event loops: all that it takes to run the steps that the core yields."""
