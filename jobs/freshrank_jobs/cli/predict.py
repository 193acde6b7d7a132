"""`freshrank predict` scores a file or a folder of raw rows, with the live model or any other version."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from freshrank.errors import InputError
from freshrank.logs.arrays import with_columns
from freshrank.logs.listing import Listing
from freshrank.logs.source import list_files
from freshrank.settings import Settings
from freshrank.spec import Spec
from freshrank.startup import output_to
from freshrank.storage.files import scratch, staged_file, staged_folder
from freshrank_jobs.extract.engine import Engine
from freshrank_jobs.extract.reader import Logged
from freshrank_jobs.prediction.predictor import Predictor, StoredVersion, scored
from freshrank_jobs.prediction.rows import Rows
from freshrank_jobs.prediction.saved_model import SavedModel
from freshrank_jobs.spark import local_session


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
        for table in self._tables() if self._has_rows else ():
            # A score is printed with only the digits that a float32 has.
            digits = {label: table[label].cast(pa.float32()).cast(pa.string()) for label in self._rows.schema.labels}
            table = with_columns(table, {label: texts.cast(pa.float64()) for label, texts in digits.items()})
            yield from map(json.JSONEncoder(default=str).encode, table.to_pylist())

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
        if self.source.is_dir():
            with staged_folder(output.resolve()) as attempt:
                return self._write_parts(attempt)
        with staged_file(output) as attempt:
            return _write_parquet(self._tables(), self._rows.result, attempt)

    def _tables(self) -> Iterator[pa.Table]:
        requests = self._rows.read(partial(local_session, self.settings, self._listing.size))
        return scored(self._predictor(), self._rows, requests)

    def _write_parts(self, folder: Path) -> int:
        """Write a file for each task, whose names are in the order of the rows. Return how many rows there are."""
        rows = self._rows
        with self._stored.export() as export, scratch() as indexes, output_to(self.settings.log_file("predict")):

            def work(task: int, logged: Iterator[Logged]) -> int:
                tables = scored(_loaded(export), rows, rows.requests(logged))
                return _write_parquet(tables, rows.result, folder / f"part-{task:05}.parquet")

            engine = Engine(partial(local_session, self.settings, self._listing.size), indexes)
            return sum(rows.shaping(engine).map(engine, work))

    def _predictor(self) -> Predictor:
        """Ask a server that is up for the live model. Starting one takes longer than loading the export here."""
        from freshrank_jobs.release.folder import advertised_url

        if self.number is None and (url := self.settings.serving_url or advertised_url(self.settings)):
            from freshrank.clients.serving import ServingClient

            server, labels = ServingClient.each(url, self.spec.name)[0], self._rows.schema.labels
            return lambda request: server.predict(request.to_pydict(), labels)
        with self._stored.export() as export, output_to(self.settings.log_file("predict")):
            return SavedModel(export)

    @cached_property
    def _has_rows(self) -> bool:
        if not self.source.exists():
            raise InputError(f"There is no file {self.source}. Give Parquet, CSV or JSON lines, or a folder of those.")
        return bool(self._stored and self._listing.size)

    @cached_property
    def _listing(self) -> Listing:
        return list_files(str(self.source.resolve()))

    @cached_property
    def _stored(self) -> StoredVersion:
        return StoredVersion.find(self.settings, self.spec, self.number)

    @cached_property
    def _rows(self) -> Rows:
        if clash := [name for name in self.keep if name in self._stored.spec.labels]:
            raise InputError(f"The scores' column is called {clash[0]!r} too. Keep an id, and join on that.")
        return Rows.open(self._listing, self._stored.spec, self._stored.sent, list(dict.fromkeys(self.keep)))


@cache
def _loaded(export: Path) -> SavedModel:
    """A worker of Spark runs many tasks, and loads the model once."""
    return SavedModel(export)


def _write_parquet(tables: Iterable[pa.Table], schema: pa.Schema, path: Path) -> int:
    count = 0
    with pq.ParquetWriter(path, schema) as writer:
        for table in tables:
            writer.write_table(table)
            count += len(table)
    return count
