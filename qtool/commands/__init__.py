"""The commands, as functions that return plain results."""
