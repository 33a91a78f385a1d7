"""What users subclass and receive, and how a model definition is found and checked."""
