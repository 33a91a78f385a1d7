"""The config: typed, frozen, and validated once. Loads without TensorFlow."""
