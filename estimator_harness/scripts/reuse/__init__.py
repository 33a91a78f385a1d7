"""Keeps the graphs and sessions of a script's `evaluate` and `train` for its next calls.

The input_fn is called each time. The model_fn is skipped if it would build the same again, and the
script has no way to notice.
"""
