"""An Airflow DAG for each spec in FRESHRANK_PIPELINES, which retrains and releases its model.

Its tasks are the stages that `include/freshrank/stages.py` declares.
"""

from freshrank_airflow import retraining_dags

retraining_dags()
