"""A stand-in for TensorFlow Serving on laptops and in tests: the same folders, config file and APIs."""
