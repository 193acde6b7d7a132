"""Finds a version of a pipeline, and scores rows with its export or through its server."""

import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from freshrank.errors import InputError, PermanentError
from freshrank.history.bundle import Bundle
from freshrank.lifecycle.plan import Plan
from freshrank.lifecycle.versions import Version
from freshrank.settings import Settings
from freshrank.spec import Spec
from freshrank.state.bundles import open_bundle
from freshrank.state.releases import ReleaseLog, Snapshot, live_snapshot
from freshrank.state.runs import Run, Versions
from freshrank.state.workspace import open_workspace
from freshrank.storage.files import scratch
from freshrank_jobs.mlflow_model.freshrank_pyfunc import spans_of_calls
from freshrank_jobs.prediction.rows import Request, Rows

# It is given one request, and returns each label's scores.
Predictor = Callable[[pa.Table], Mapping[str, Any]]


@dataclass(frozen=True)
class StoredVersion:
    settings: Settings
    version: Version
    run: Run
    spec: Spec  # as it was trained, but with today's paths and layout of the logs
    is_live: bool  # then it has the snapshot that it is served with, and otherwise the one that it was released with

    @classmethod
    def find(cls, settings: Settings, spec: Spec, number: int | None) -> Self:
        """Find a version by its number, or else the live one."""
        name, workspace = spec.name, open_workspace(settings, spec.name)
        live = ReleaseLog(workspace).live
        if version := Versions(workspace).get(number or (live.version if live else 0)):
            run = Run(workspace, version.run)
            trained = run.brief_plan.spec if run.has(Plan) else spec
            logs = spec.logs.model_copy(update={"derive": trained.logs.derive})
            return cls(settings, version, run, trained.model_copy(update={"logs": logs}), not number)
        if number:
            raise InputError(f"{name} has no version {number}. `freshrank status` lists those that it has.")
        raise PermanentError(f"No model of {name} is live. `freshrank run` makes one; `status` tells of past runs.")

    @cached_property
    def sent(self) -> Bundle | None:
        """The counters and sequences that callers of this model send, if there are any."""
        if not self.spec.serving.sent:
            return None
        snapshot = live_snapshot(self.run.workspace) if self.is_live else Snapshot.of(self.run.brief_plan)
        return open_bundle(snapshot, self.run.workspace, self.run.brief_plan.spec) if snapshot else None

    @contextmanager
    def export(self) -> Iterator[Path]:
        """Yield a copy, which no release can remove."""
        run = self.run
        snapshot = live_snapshot(run.workspace) if self.is_live else None
        with scratch() as folder:
            if snapshot and run.has(Plan) and snapshot != Snapshot.of(run.brief_plan):
                self._copy_refreshed(folder)
            else:
                from freshrank_jobs.release.recovery import fetch_export

                fetch_export(self.settings, run.workspace, self.version.number, run.name, folder)
            yield folder

    def _copy_refreshed(self, folder: Path) -> None:
        """A refreshed export is nowhere but in the servers' folder."""
        from freshrank_jobs.release.folder import ServingFolder

        settings, name = self.settings, self.spec.name
        if not (ServingFolder.exists(settings) and (stable := ServingFolder(settings).entry(name).stable)):
            raise InputError(
                "The live model has been refreshed, and this machine does not see FRESHRANK_SERVING_FOLDER. "
                f"Ask for version {self.version.number}, to score with the features that it was released with."
            )
        shutil.copytree(ServingFolder(settings).files(name, stable), folder, dirs_exist_ok=True)


def scores(predictor: Predictor, request: pa.Table, labels: Sequence[str]) -> np.ndarray:
    """Score any number of rows, in calls that an export accepts. The result has a column for each label."""
    texts = (column for column in request.columns if column.type == pa.string())
    characters = sum((pc.binary_length(column).to_numpy() for column in texts), np.zeros(len(request), np.int64))
    replies = (predictor(request[span]) for span in spans_of_calls(characters))
    blocks = [np.column_stack([reply[label] for label in labels]) for reply in replies]
    return np.concatenate([np.empty((0, len(labels))), *blocks])


def scored(predictor: Predictor, rows: Rows, requests: Iterable[Request]) -> Iterator[pa.Table]:
    """Yield the kept columns of each request, with a column of scores for each label."""
    for request, kept in requests:
        yield pa.table([*kept.columns, *scores(predictor, request, rows.schema.labels).T], schema=rows.result)
