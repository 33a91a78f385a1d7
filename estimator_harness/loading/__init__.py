"""Finds a model definition, imports it and checks its types."""
