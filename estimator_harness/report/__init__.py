"""One self-contained HTML page about a run, a search or several runs. Loads without TensorFlow."""
