"""SavedModels from a run's checkpoints, and predictions from those."""
