"""The page that each run leaves in MLflow."""
