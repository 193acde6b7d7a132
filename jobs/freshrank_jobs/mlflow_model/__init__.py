"""What makes an export a model that MLflow can load."""
