"""Clients of the services around a pipeline: MLflow, the model servers and Spark."""
