"""What users subclass and receive."""
