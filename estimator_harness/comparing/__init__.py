"""Compares two trained models: their variables, and their predictions for the same rows."""
