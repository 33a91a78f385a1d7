"""Saves a worker's state in a checkpoint, and starts a run from earlier weights."""
