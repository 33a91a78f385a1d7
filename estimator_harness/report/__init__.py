"""One self-contained HTML page about a run or a search. Loads without TensorFlow."""
