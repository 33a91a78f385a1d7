"""The table of changes to other packages, the code that makes them, and the larger wrappers."""
