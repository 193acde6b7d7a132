"""Shows broken specs in Airflow."""

from freshrank.errors import InputError
from freshrank.pipelines import find_pipelines
from freshrank.settings import load_settings


def check_specs() -> None:
    """Raise if any spec is broken, so that Airflow shows why among its import errors. Give it a DAG file of its own."""
    if problems := find_pipelines(load_settings())[1]:
        raise InputError("These specs have no DAG:\n" + "\n".join(problems))
