"""Trains click and feed ranking models, and keeps them fresh.

`fit` and `load` are public, as are the command line, the spec and the settings. The modules of this package are
internal. They hold what every stage shares: the spec, stored formats, metrics, the gate's rule and the service clients.
"""

import importlib.util
import os
import random
from collections.abc import Mapping
from typing import Any

__all__ = ["fit", "load"]
__version__ = "0.2.0"


def fit(rows: Any, spec: str | os.PathLike[str] | Mapping[str, Any]) -> Any:
    """Train a model in this process, with the stages of a pipeline's first run. The newest rows are its holdout.

    Args:
        rows: A data frame of pandas, Polars or Arrow, with the columns of the logs.
        spec: The path of a spec, or a dict with its keys. A dict may lack `name` and `logs.path`.

    Returns:
        A model with `score(rows)`, `why(row)` and `metrics`.
    """
    return _interface().fit(rows, spec)


def load(spec: str | os.PathLike[str] | Mapping[str, Any], version: int | None = None) -> Any:
    """Return a pipeline's live model, or another version, as `fit` returns one. The settings say where it is stored."""
    return _interface().load(spec, version)


def _interface() -> Any:
    """Import it only when it is used, because Airflow imports this package, and may have been given no other."""
    if importlib.util.find_spec("freshrank_jobs") is None:
        raise ImportError(
            "This is freshrank-airflow, which has only what Airflow needs. To train or load a model, install the "
            "distribution freshrank in an environment of its own."
        )
    state = random.getstate()  # Importing Rich draws a number, which would shift a sequence that the user has seeded.
    interface = importlib.import_module("freshrank_jobs.notebook.api")
    random.setstate(state)
    return interface
