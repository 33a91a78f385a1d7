"""One run, from a request to its exports, on one worker or many."""
