"""Makes the HTML report that each run leaves in MLflow."""
