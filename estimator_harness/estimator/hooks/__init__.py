"""Runs the user's hooks around each step, and saves their state."""
