"""The places that hold entries."""
