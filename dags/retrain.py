"""An Airflow DAG for each spec in FRESHRANK_PIPELINES, which retrains and releases its model."""

from freshrank_airflow import retraining_dags

retraining_dags()
