"""Planned runs whose records are in bulk storage, made without Spark or MLflow."""

import shutil
from contextlib import nullcontext
from pathlib import Path

import numpy as np

from freshrank.lifecycle.versions import Lineage
from freshrank.logs.input_files import extraction_settings
from freshrank.state.runs import Run
from freshrank.state.workspace import open_workspace
from freshrank_jobs.context import Context
from tests.builders import DAY, plan_for, publish_day


def planned(settings, spec, rows, slices):
    workspace = open_workspace(settings, spec.name)
    publish_day(workspace, spec, DAY, rows, slices)
    records = workspace.revision(DAY, extraction_settings(spec))
    records.publish_copy(local := records.folder.rename(workspace.root / "local"))
    shutil.rmtree(local)
    plan = plan_for(spec, [workspace.manifest(DAY, extraction_settings(spec))], Lineage())
    Run(workspace, plan.run_name).put(plan)
    return Context(settings, spec, DAY, plan.run_name)


def weights(checkpoint):
    with nullcontext(checkpoint) if isinstance(checkpoint, Path) else checkpoint.on_disk() as folder:
        parts = [np.load(folder / name) for name in ("table.npy", "accumulators.npy")]
        parts += [array for name in ("dense.npz", "adam.npz") for array in np.load(folder / name).values()]
    return np.concatenate([part.ravel() for part in parts])
