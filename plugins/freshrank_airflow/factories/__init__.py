"""The functions that make freshrank's DAGs, for the specs that they are given or those in FRESHRANK_PIPELINES."""

from freshrank_airflow.factories.experiment import experiment_dags
from freshrank_airflow.factories.housekeeping import housekeeping_dag
from freshrank_airflow.factories.override import override_dags
from freshrank_airflow.factories.retraining import retraining_dags
from freshrank_airflow.factories.specs import check_specs

__all__ = ["check_specs", "experiment_dags", "housekeeping_dag", "override_dags", "retraining_dags"]
