"""The commands as functions, one in each file."""
