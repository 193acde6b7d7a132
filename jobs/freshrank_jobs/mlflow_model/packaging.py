"""Writes the files that MLflow needs beside an export. The export itself is neither changed nor copied."""

from importlib import metadata
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from freshrank.clients.registry import SPEC_FILE
from freshrank.evaluation.results import PROBE, Probe
from freshrank.spec import Spec
from freshrank_jobs.mlflow_model import freshrank_pyfunc

EXAMPLE_ROWS = 3
REQUIRED = ("mlflow", "tensorflow", "numpy", "pandas")


def write_model_files(spec: Spec, probe: Probe, folder: Path, identity: dict[str, str]) -> None:
    """`folder` must not exist. `identity` has the ids by which MLflow links the model to its run."""
    import mlflow.pyfunc
    import pandas as pd
    from mlflow.models import Model, ModelSignature
    from mlflow.types import ColSpec, Schema

    inputs = Schema([ColSpec(_type_of(values[0]), name) for name, values in probe.inputs.items()])
    loader = Path(freshrank_pyfunc.__file__)
    mlflow.pyfunc.save_model(
        str(folder),
        loader_module=loader.stem,
        code_paths=[str(loader)],
        mlflow_model=Model(**identity),
        signature=ModelSignature(inputs, Schema([ColSpec("double", label) for label in spec.labels])),
        input_example=pd.DataFrame({name: values[:EXAMPLE_ROWS] for name, values in probe.inputs.items()}),
        pip_requirements=[f"{name}=={metadata.version(name)}" for name in REQUIRED],
    )
    probe.write(folder / PROBE)
    YAML().dump(spec.model_dump(mode="json", exclude_defaults=True), folder / SPEC_FILE)


def _type_of(value: object) -> Any:
    from mlflow.types import DataType
    from mlflow.types.schema import Array

    return Array(DataType.double) if isinstance(value, list) else "string" if isinstance(value, str) else "double"
