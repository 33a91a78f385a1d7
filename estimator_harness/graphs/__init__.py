"""Reading and rewriting the graph that a model_fn has built."""
