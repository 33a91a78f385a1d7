"""Scores a SavedModel on labelled files, overall and by slice, in one pass."""
