"""freshrank's DAG factories, operators and plugin for Airflow. Importing them loads neither TensorFlow nor Spark.

A DAG file calls the factories: `retraining_dags()`, `override_dags()`, `experiment_dags()`, `housekeeping_dag()` and
`check_specs()`. They are in `factories`. Each takes the folder of specs, if that is not FRESHRANK_PIPELINES.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from freshrank_airflow.factories import (
        check_specs,
        experiment_dags,
        housekeeping_dag,
        override_dags,
        retraining_dags,
    )

__all__ = ["check_specs", "experiment_dags", "housekeeping_dag", "override_dags", "retraining_dags"]


def __getattr__(name: str) -> Any:
    """Import the factories on first use. Every Airflow process loads the plugin, and few need the Spark provider."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.factories"), name)
