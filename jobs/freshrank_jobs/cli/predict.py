"""`freshrank predict` scores a file or a folder of raw rows, with the live model or any other version."""

import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import pyarrow as pa

from freshrank.clients.serving import ServingClient
from freshrank.errors import InputError, PermanentError
from freshrank.lifecycle.plan import Plan
from freshrank.lifecycle.versions import Version
from freshrank.logs.listing import Listing
from freshrank.logs.source import list_files
from freshrank.records.schema import Schema
from freshrank.settings import Settings
from freshrank.spec import Spec
from freshrank.state.bundles import open_bundle
from freshrank.state.opening import open_workspace
from freshrank.state.releases import ReleaseLog
from freshrank.state.runs import Run
from freshrank.state.snapshots import Snapshot, live_snapshot
from freshrank.state.versions import Versions
from freshrank.storage.files import staged_file, staged_folder
from freshrank.storage.scratch import scratch
from freshrank_jobs.local.output import output_to
from freshrank_jobs.local.spark_session import quiet_spark
from freshrank_jobs.prediction.reading import Rows
from freshrank_jobs.prediction.scoring import Model, Scoring, loaded, write_parquet
from freshrank_jobs.release.exports import fetch_export
from freshrank_jobs.release.folder import ServingFolder
from freshrank_jobs.release.servers import model_server


@dataclass(frozen=True)
class Prediction:
    settings: Settings
    spec: Spec
    source: Path
    number: int | None = None  # None for the live model, with the snapshot that it is served with
    keep: Sequence[str] = ()

    def lines(self) -> Iterator[str]:
        if self.source.is_dir():
            raise InputError(
                f"{self.source} is a folder, whose scores go into a folder of Parquet files. Name it in --output."
            )
        for table in self._tables():
            yield from (json.dumps(row, default=str) for row in table.to_pylist())

    def write(self, output: Path) -> int:
        """Write Parquet, which appears only once it is whole. Return how many rows it has."""
        if not (self.source.is_dir() or output.suffix.lower() in (".parquet", ".pq")):
            raise InputError(
                f"--output writes a Parquet file, so end {output} in .parquet. Leave it out for JSON lines."
            )
        if output.exists():
            raise InputError(f"{output} exists. Give --output a new name.")
        if not self._has_rows:
            raise InputError(f"There are no rows to score in {self.source}.")
        if not self.source.is_dir():
            with staged_file(output) as attempt:
                return write_parquet(self._tables(), self._scoring.result, attempt)
        scoring = self._scoring
        with self._export() as export, staged_folder(output.resolve()) as attempt:
            return scoring.in_spark(quiet_spark(self.settings, self._listing.size), export, attempt)

    def _tables(self) -> Iterator[pa.Table]:
        if self._has_rows:
            scoring = self._scoring
            with self._model() as model:
                yield from scoring.in_this_process(model, partial(quiet_spark, self.settings, self._listing.size))

    @cached_property
    def _has_rows(self) -> bool:
        if not self.source.exists():
            raise InputError(f"There is no file {self.source}. Give Parquet, CSV or JSON lines, or a folder of those.")
        return bool(self._version and self._listing.size)

    @cached_property
    def _listing(self) -> Listing:
        return list_files(str(self.source.resolve()))

    @cached_property
    def _version(self) -> Version:
        name, workspace = self.spec.name, open_workspace(self.settings, self.spec.name)
        live = ReleaseLog(workspace).live
        if version := Versions(workspace).get(self.number or (live.version if live else 0)):
            return version
        if self.number:
            raise InputError(f"{name} has no version {self.number}. `freshrank status` lists those that it has.")
        raise PermanentError(f"No model of {name} is live. `freshrank run` makes one; `status` tells of past runs.")

    @cached_property
    def _run(self) -> Run:
        return Run(open_workspace(self.settings, self.spec.name), self._version.run)

    @cached_property
    def _scoring(self) -> Scoring:
        # The spec may have been edited since: what counts is what the version takes.
        run, keep = self._run, list(dict.fromkeys(self.keep))
        trained = run.brief_plan.spec if run.has(Plan) else self.spec
        if clash := [name for name in keep if name in trained.labels]:
            raise InputError(f"The scores' column is called {clash[0]!r} too. Keep an id, and join on that.")
        logs = self.spec.logs.model_copy(update={"derive": trained.logs.derive})
        snapshot = None
        if trained.serving.sent:
            snapshot = Snapshot.of(run.brief_plan) if self.number else live_snapshot(run.workspace)
        rows = Rows.open(self._listing, logs, Schema.of(trained), keep)
        return Scoring(rows, open_bundle(snapshot, run.workspace, trained) if snapshot else None)

    @contextmanager
    def _model(self) -> Iterator[Model]:
        if self.number is None:
            with model_server(self.settings) as url:
                yield partial(
                    ServingClient.each(url, self.spec.name)[0].predict, labels=self._scoring.rows.schema.labels
                )
        else:
            with self._export() as export, output_to(self.settings.log_file("predict")):
                model = loaded(export)
            yield model.scores

    @contextmanager
    def _export(self) -> Iterator[Path]:
        """Yield a copy, which no release can remove. A refreshed export is nowhere but in the servers' folder."""
        settings, run, name = self.settings, self._run, self.spec.name
        snapshot = None if self.number else live_snapshot(run.workspace)
        with scratch() as folder:
            if not (snapshot and run.has(Plan)) or snapshot == Snapshot.of(run.brief_plan):
                fetch_export(settings, run.workspace, self._version.number, run.name, folder)
            elif ServingFolder.exists(settings) and (stable := (serving := ServingFolder(settings)).entry(name).stable):
                shutil.copytree(serving.files(name, stable), folder, dirs_exist_ok=True)
            else:
                raise InputError(
                    "The live model has been refreshed, and this machine does not see FRESHRANK_SERVING_FOLDER. "
                    f"--version {self._version.number} scores with the features that it was released with."
                )
            yield folder
