"""Finds the specs for the factories, and shows the broken ones in Airflow."""

from pathlib import Path

from freshrank.errors import InputError
from freshrank.pipelines import Pipeline, require_pipelines
from freshrank.settings import load_settings
from freshrank_airflow.execution.process import require_full_install

# A spec or a folder of them, such as one beside the DAG file. None stands for FRESHRANK_PIPELINES.
Specs = Path | str | None


def pipelines_in(specs: Specs) -> list[Pipeline]:
    return _found(specs)[0]


def check_specs(specs: Specs = None) -> None:
    """Raise if any spec is broken, so that Airflow shows why among its import errors. Give it a DAG file of its own."""
    if problems := _found(specs)[1]:
        raise InputError("These specs have no DAG:\n" + "\n".join(problems))


def _found(specs: Specs) -> tuple[list[Pipeline], list[str]]:
    settings = load_settings()
    if not settings.pods:
        require_full_install()
    return require_pipelines(settings.model_copy(update={"pipelines": Path(specs).resolve()}) if specs else settings)
