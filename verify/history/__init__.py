"""The history checker: real processes record what they did while a nemesis breaks things, and a judge reads it."""
