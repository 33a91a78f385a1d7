"""Hyperparameter search: Optuna chooses, and each trial is an ordinary run."""
