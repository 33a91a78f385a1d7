"""Records a run's progress: on the screen, in metrics.jsonl and for TensorBoard."""
