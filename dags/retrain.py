"""An Airflow DAG for each spec in FRESHRANK_PIPELINES, which retrains and releases its model.

`freshrank_airflow/factories.py` makes it from the stages that `freshrank/stages.py` declares.
"""

from freshrank_airflow import retraining_dags

retraining_dags()
