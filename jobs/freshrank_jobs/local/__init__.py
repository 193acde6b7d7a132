"""The embedded defaults: Airflow, Spark and a model server on this machine, with nothing to set up."""
