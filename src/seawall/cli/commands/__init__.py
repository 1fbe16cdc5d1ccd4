"""One module for each command. Each has `register(commands)`, and imports what is optional only when it runs."""
