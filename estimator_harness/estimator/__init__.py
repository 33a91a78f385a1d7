"""Builds and runs a model's graphs, for the loop to drive."""
