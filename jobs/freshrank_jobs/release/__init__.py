"""Changes what the model servers serve."""
