"""Writes the files that MLflow needs beside an export. The export itself is neither changed nor copied."""

import inspect
from importlib import metadata
from pathlib import Path

from ruamel.yaml import YAML

from freshrank.clients.registry import SPEC_FILE
from freshrank.evaluation.results import PROBE, Probe
from freshrank.records.interface import DEFAULT, RANK, LoggedTypes
from freshrank.spec import Spec
from freshrank.storage.documents import digest
from freshrank.storage.files import scratch
from freshrank_client import transport, values, version
from freshrank_jobs.mlflow_model import freshrank_pyfunc

EXAMPLE_ROWS = 3
REQUIRED = ("mlflow", "tensorflow", "numpy", "pandas")


def write_model_files(spec: Spec, probe: Probe, folder: Path, identity: dict[str, str]) -> None:
    """`folder` must not exist. `identity` has the ids by which MLflow links the model to its run."""
    import mlflow.pyfunc
    import pandas as pd
    from mlflow.models import Model, ModelSignature
    from mlflow.types.schema import AnyType, ColSpec, Schema

    # MLflow would refuse a column of any other type than the one declared, even integers for text or for doubles.
    inputs = Schema([ColSpec(AnyType(), name, required) for name, required in _columns(spec, probe).items()])
    with scratch() as code:
        loader = _write_loader(code)
        mlflow.pyfunc.save_model(
            str(folder),
            loader_module=f"{loader.name}.freshrank_pyfunc",
            code_paths=[str(loader)],
            mlflow_model=Model(**identity),
            signature=ModelSignature(inputs, Schema([ColSpec("double", label) for label in spec.labels])),
            input_example=pd.DataFrame({name: column[:EXAMPLE_ROWS] for name, column in probe.inputs.items()}),
            pip_requirements=[f"{name}=={metadata.version(name)}" for name in REQUIRED],
        )
    probe.write(folder / PROBE)
    YAML().dump(spec.model_dump(mode="json", exclude_defaults=True), folder / SPEC_FILE)


def _columns(spec: Spec, probe: Probe) -> dict[str, bool]:
    """Map each name that a data frame may have to whether it must. Those of whole rows come first, in their order."""
    inputs = dict(zip(probe.signatures.get(DEFAULT, probe.inputs), probe.inputs, strict=True))
    aliases = freshrank_pyfunc.aliases(inputs, LoggedTypes.of(spec, {}).time_column)
    required = (inputs.keys() & probe.signatures.get(RANK, inputs)) - {*aliases.values()}
    names = [*probe.inputs, *inputs, *(column for columns in probe.signatures.values() for column in columns), *aliases]
    return {name: name in required for name in names}


def _write_loader(parent: Path) -> Path:
    """Write a package that is named after its content, since a process may load models of several releases."""
    modules = (freshrank_pyfunc, transport, values, version)
    sources = {"__init__": ""} | {module.__name__.split(".")[-1]: inspect.getsource(module) for module in modules}
    (package := parent / f"freshrank_model_{digest(sources)}").mkdir()
    for name, source in sources.items():
        (package / f"{name}.py").write_text(source.replace("freshrank_client", package.name), encoding="utf-8")
    return package
