"""Planned runs whose records are in bulk storage, made without Spark or MLflow."""

import shutil

import numpy as np

from freshrank import bulk
from freshrank.lineage import Lineage
from freshrank.planner import make_plan
from freshrank.records.manifest import MANIFEST
from freshrank.runs import Run
from freshrank.window import Window
from freshrank.workspace import Workspace
from freshrank_jobs.stages.context import Context
from tests.builders import DAY, publish_day


def planned(settings, spec, rows, slices):
    workspace = Workspace.of(settings, spec.name)
    (manifest,) = Window.read(workspace.window(publish_day(workspace, spec, DAY, rows, slices))).manifests(workspace)
    folder = workspace.revision(DAY, manifest.revision)
    local = folder.rename(workspace.root / "local")
    bulk.publish_copy(workspace, local, folder, [MANIFEST])
    shutil.rmtree(local)
    plan = make_plan(spec, [manifest], Lineage())
    plan.write(Run(workspace, plan.run_name).plan_file)
    return Context(settings, spec, DAY, plan.run_name)


def weights(checkpoint):
    with bulk.on_disk(checkpoint) as folder:
        parts = [np.load(folder / name) for name in ("table.npy", "accumulators.npy")]
        parts += [array for name in ("dense.npz", "adam.npz") for array in np.load(folder / name).values()]
    return np.concatenate([part.ravel() for part in parts])
