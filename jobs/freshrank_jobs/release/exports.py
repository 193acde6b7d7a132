"""Finds the files of a version's export."""

from pathlib import Path

from freshrank.clients.registry import Registry
from freshrank.errors import InputError
from freshrank.evaluation.results import PROBE, Probe
from freshrank.settings import Settings
from freshrank.state.runs import Run
from freshrank.state.versions import Versions
from freshrank.state.workspace import Workspace


def fetch_export(settings: Settings, workspace: Workspace, number: int, run_name: str, folder: Path) -> None:
    """Copy the model from the run's own export, or from MLflow once retention has removed that."""
    run, version = Run(workspace, run_name), Versions(workspace).get(number)
    if run.export.exists() and (probe := run.get(Probe)):
        run.export.copy_to(folder)
        probe.write(folder / PROBE)
    elif version and version.model == "removed":
        raise InputError(
            f"Retention has removed the files of version {version.number}. Pick a newer one. "
            "FRESHRANK_ROLLBACK_VERSIONS, or an alias in MLflow, keeps more of them in future."
        )
    else:
        Registry(settings, workspace.name).download(number, folder)
