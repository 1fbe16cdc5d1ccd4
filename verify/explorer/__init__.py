"""Plays seeded schedules of Seawall's own generators and scripts, one step at a time."""
