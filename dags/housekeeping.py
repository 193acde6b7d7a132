"""One Airflow DAG that looks after every pipeline."""

from freshrank_airflow import housekeeping_dag

housekeeping_dag()
