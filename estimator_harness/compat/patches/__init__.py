"""Every change that the harness makes to another package's functions and objects."""
