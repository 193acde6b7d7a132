"""Scores raw rows with a trained model, for `freshrank predict` and for the Python interface."""
