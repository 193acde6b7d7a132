"""Runs Airflow, Spark and a model server on this machine, with nothing for the user to set up."""
