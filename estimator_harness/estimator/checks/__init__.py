"""Finds what would make a run wrong or inexact, in its graph and in its first steps."""
