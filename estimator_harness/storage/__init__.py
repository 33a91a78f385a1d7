"""The only code that touches a run's files."""
