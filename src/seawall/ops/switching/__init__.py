"""Modes, canaries and rehearsals: how they are stored, reach every process, and change a call's way."""
