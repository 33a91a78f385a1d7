"""Workers: how they start, how they talk, and what they put into the graph."""
