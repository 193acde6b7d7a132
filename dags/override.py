"""An Airflow DAG for each spec, whose form rolls the live model back or promotes a version."""

from freshrank_airflow import override_dags

override_dags()
