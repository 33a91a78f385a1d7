"""The command line: flags in, one call, the result out. Loads without TensorFlow."""
