"""The Python interface: `freshrank.fit` and `freshrank.load`, and the model that both return."""
