"""Publishes the parts of the joined tables that an export carries, as they are on the run's own day."""

import logging
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa

from freshrank.features.remembered import NOBODY, keys_by
from freshrank.history.bundle import KEY_BYTES, TABLES, JoinedTables, bytes_in_a_server, too_large, value_column
from freshrank.history.events import IDS, KEY, integers
from freshrank.history.files import CONTENTS, Contents, write_range
from freshrank.logs.faults import whole
from freshrank.logs.files import FAULT
from freshrank.records.conversion import logged_column, with_text_ids
from freshrank.records.schema import Schema
from freshrank.records.signatures import JoinedTable, Signatures
from freshrank.spec.names import mentioned
from freshrank.state.snapshots import live_snapshot
from freshrank.storage.documents import digest
from freshrank_jobs.context import Context
from freshrank_jobs.extract.carried import Origins
from freshrank_jobs.extract.days import Days
from freshrank_jobs.extract.engine import Engine
from freshrank_jobs.extract.frames import CANNOT_READ, frame_of, settled_schema, translate_errors
from freshrank_jobs.extract.reading import Reader, in_plain_types, unpacked
from freshrank_jobs.extract.shaping import Shaper, in_packs
from freshrank_jobs.extract.table_copies import keep_newest

log = logging.getLogger("freshrank")
# The servers of a spec that has no history, and no limit of its own, were not sized for more.
UNASKED_GB = 0.1


class _TooLargeError(Exception):
    pass


def bundle_tables(context: Context, engine: Engine, days: Days, cutoff: int) -> str | None:
    """Return the name of the blob, or None if there is nothing to carry. Later rows are joined to what it carries."""
    if context.is_backtest or not days.joined:
        return None
    spec, readers = days.spec, [files.copy(files.paths[context.day]) for files in days.joined]
    origins = days.origins(lambda: engine.spark).limited_to([reader.columns for reader in readers])
    if not (tables := origins.tables()) or not (name := _bundled(context, engine, days, origins, readers)):
        return None
    for join in (table.join for table in tables):
        keep_newest(
            context.workspace,
            spec,
            days.input_files.source,
            spec.logs.joins[join],
            readers[join],
            days.input_files.joins[join],
            cutoff,
        )
    return name


def _bundled(context: Context, engine: Engine, days: Days, origins: Origins, readers: list[Reader]) -> str | None:
    spec, tables = days.spec, origins.tables()
    files = [days.input_files.joins[table.join].fingerprint for table in tables]
    blob = context.workspace.blobs[f"tables/{digest(days.input_files.settings, tables, files, spec.serving.sent)}"]
    if blob.exists():
        return blob.name
    # Once the live model carries the tables, callers may have come to rely on that.
    is_asked_for = bool(spec.features.history_keys or spec.serving.max_bundle_gb or live_snapshot(context.workspace))
    most_gb = spec.serving.most_gb if is_asked_for else UNASKED_GB
    bundler = _Bundler(engine, days, Signatures(Schema.of(spec), tables), most_gb)
    try:
        with blob.staged() as folder, translate_errors(*CANNOT_READ, only_files=True):
            rows = {str(t.join): bundler.write(t, readers[t.join], origins.derived[t.join], folder) for t in tables}
            JoinedTables(tables=tables, sizes=list(bundler.sizes.values())).write(folder / TABLES)
            Contents(ranges=1, since=0, until=0, rows=rows, keys=rows).write(folder / CONTENTS)
    except _TooLargeError:
        if is_asked_for:
            raise too_large(bundler.sizes, most_gb) from None
        log.warning(
            "The joined tables take over %g GB, so the export does not carry them and `rank` takes every feature. "
            "Set serving.max_bundle_gb to have them carried.",
            most_gb,
        )
        return None
    return blob.name


class _Bundler:
    def __init__(self, engine: Engine, days: Days, signatures: Signatures, most_gb: float) -> None:
        self._engine, self._spec, self._signatures, self._most_gb = engine, days.spec, signatures, most_gb
        self.sizes: dict[str, int] = {}

    def write(self, table: JoinedTable, reader: Reader, derived: Mapping[str, str], folder: Path) -> int:
        """Write the table in the order of its keys, and return how many rows it has."""
        title, parts = ", ".join(table.columns), list[pa.Table]()
        self.sizes[title] = 0
        for rows, is_default in self._derived(table, reader, derived) if derived else _as_they_are(reader):
            own = self._converted(table, rows)
            parts.append(own if is_default else own.filter(integers(own, KEY) != NOBODY))
            self.sizes[title] += KEY_BYTES * len(own) + sum(
                bytes_in_a_server(self._signatures.features[name], whole(own[value_column(name)]))
                for name in table.columns
            )
            if sum(self.sizes.values()) > self._most_gb * 1e9:
                raise _TooLargeError
        kept = pa.concat_tables(parts, promote_options="permissive")
        write_range(kept.take(np.argsort(integers(kept, KEY))), folder, str(table.join), 0)
        return len(kept)

    def _converted(self, table: JoinedTable, rows: pa.Table) -> pa.Table:
        """A value that extraction would reject a row for is missing here."""
        logs, signatures = self._spec.logs, self._signatures
        join = logs.joins[table.join]
        ids = [logged_column(rows, name, logs, join.path).as_ids()[0].cast(pa.string()) for name in join.keys.values()]
        keys = keys_by(table.keys, dict(zip(table.keys, ids, strict=True)))
        values = {
            value_column(name): signatures.features[name].from_logs(logged_column(rows, name, logs, join.path))[0]
            for name in table.columns
        }
        own = with_text_ids(pa.table(values))
        return own.append_column(KEY, pa.array(keys)).append_column(IDS, pa.StructArray.from_arrays(ids, table.keys))

    def _derived(
        self, table: JoinedTable, reader: Reader, derived: Mapping[str, str]
    ) -> Iterator[tuple[pa.Table, bool]]:
        """Yield the rows with what is derived from them, and then what is derived from a row of missing values."""
        spark, logs = self._engine.spark, self._spec.logs
        join = logs.joins[table.join]
        used = {*join.keys.values(), *table.columns}
        read = [
            name
            for name in dict.fromkeys(reader.columns)
            if name in {*used, *derived.values(), *mentioned(derived.values())}
        ]
        tasks = reader.tasks(spark.sparkContext.defaultParallelism)
        frame = frame_of(spark, reader, tasks, settled_schema(reader, read), logs.timezone)
        nothing = spark.range(1).drop("id").unionByName(frame.limit(0), allowMissingColumns=True)
        alone = logs.model_copy(update={"derive": dict(derived), "where": None, "time": None, "time_format": None})
        shaper = Shaper(spark, alone, None, {}, used, join.path)
        for own, is_default in ((frame, False), (nothing, True)):
            for pack in in_packs(shaper.of_query(own, "").drop(FAULT)).toLocalIterator():
                yield in_plain_types(unpacked(pa.scalar(bytes(pack.rows)))), is_default


def _as_they_are(reader: Reader) -> Iterator[tuple[pa.Table, bool]]:
    yield from ((rows, False) for _, rows in reader.read(range(len(reader.parts))))
    yield pa.table({FAULT: pa.nulls(1)}), True
