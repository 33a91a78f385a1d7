"""Who the workers are, and how they start and talk. The only code that knows an engine."""
