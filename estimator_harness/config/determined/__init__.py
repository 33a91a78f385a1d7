"""Determined's experiment files, as our config. docs/determined.md lists each key."""
