"""An Airflow DAG for each spec, whose form compares variants of it or tunes it."""

from freshrank_airflow import experiment_dags

experiment_dags()
