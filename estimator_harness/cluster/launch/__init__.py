"""Starts a job's workers, supervises them, and starts them again after a kill."""
