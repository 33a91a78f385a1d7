"""The Python objects behind a user's functions and hooks: finding, comparing and storing them."""
