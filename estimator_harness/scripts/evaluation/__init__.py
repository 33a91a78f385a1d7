"""Runs a script's `evaluate`, and keeps its model's graph and session for the next one.

The input_fn is called each time, and its graph has a session of its own, so the input is exactly
stock's. Its batches are fed to the model. The model_fn is skipped if it would build the same again,
and the script has no way to notice.
"""
