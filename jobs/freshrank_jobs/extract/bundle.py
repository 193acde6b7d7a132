"""Publishes the joined tables that an export carries, and keeps copies of them for the rows that they will serve."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from freshrank.features.remembered import NOBODY, keys_by
from freshrank.history.bundle import KEY_BYTES, TABLES, JoinedTables, bytes_in_a_server, too_large, value_column
from freshrank.history.clock import Clock, as_of_now
from freshrank.history.events import CONTENTS, IDS, KEY, Contents, write_range
from freshrank.logs.arrays import FAULT, integers, whole
from freshrank.logs.values import logged_column
from freshrank.records.column_origins import Origins
from freshrank.records.interface import JoinedTable, Signatures
from freshrank.records.schema import Schema
from freshrank.spec.logs import Logs
from freshrank.state.snapshots import live_snapshot
from freshrank.state.table_copies import keep_copy
from freshrank.storage.documents import digest
from freshrank_jobs.context import Context
from freshrank_jobs.extract.batches import with_text_ids
from freshrank_jobs.extract.days import Days
from freshrank_jobs.extract.engine import Engine
from freshrank_jobs.extract.expressions import Expressions
from freshrank_jobs.extract.reader import BOOKKEEPING, Reader

log = logging.getLogger("freshrank")
# The servers of a spec that has no history, and no limit of its own, were not sized for more.
UNASKED_GB = 0.1


def bundle_tables(context: Context, engine: Engine, days: Days, cutoff: int) -> str | None:
    """Return the name of the blob with the tables of the run's own day, or None if there is nothing to carry."""
    if context.is_backtest or not days.joined:
        return None
    spec, workspace, clock = days.spec, context.workspace, Clock.of(days.spec)
    source, listings = days.input_files.source, days.input_files.joins
    readers = [files.copy(files.paths[context.day]) for files in days.joined]
    origins = Origins(spec, days.origins(lambda: engine.spark).logged, [reader.columns for reader in readers])
    if not (tables := origins.tables()):
        return None
    fingerprints = [listings[table.join].fingerprint for table in tables]
    blob = workspace.blobs[f"tables/{digest(days.input_files.settings, tables, fingerprints, spec.serving.sent)}"]
    if not blob.exists():
        # Once the live model carries the tables, callers may have come to rely on that.
        is_asked_for = bool(spec.features.history_keys or spec.serving.max_bundle_gb or live_snapshot(workspace))
        most_gb = spec.serving.most_gb if is_asked_for else UNASKED_GB
        writer = TablesWriter(spec.logs, Signatures(Schema.of(spec), tables), most_gb)
        rows = ((t, *_table_rows(engine, spec.logs, t, readers[t.join], origins.derived[t.join])) for t in tables)
        try:
            with blob.staged() as folder:
                writer.write(folder, rows)
        except TooLargeError:
            if is_asked_for:
                raise too_large(writer.sizes, most_gb) from None
            log.warning(
                "The joined tables take over %g GB, so the export does not carry them and `rank` takes every feature. "
                "Set serving.max_bundle_gb to have them carried.",
                most_gb,
            )
            return None
    for join, reader, listing in ((spec.logs.joins[t.join], readers[t.join], listings[t.join]) for t in tables):
        # A dated copy whose period has ended stays where it is.
        ended = source.copies(join, [date for date in source.periods(join) if clock.end(date) <= cutoff][-1:])
        if listing.path not in (dated.path for dated in ended.values()):
            columns = sorted({name for part in reader.parts for name in part.sources})
            copy = as_of_now(clock, listing.fingerprint, cutoff, columns)
            keep_copy(workspace, join, copy, listing.size, partial(_write_copy, reader))
    return blob.name


def _write_copy(reader: Reader, folder: Path) -> None:
    for number, (_, rows) in enumerate(reader.read(range(len(reader.parts)))):
        kept = rows.select([name for name in rows.column_names if name not in BOOKKEEPING])
        pq.write_table(kept, folder / f"{number:05}.parquet")


def _table_rows(
    engine: Engine, logs: Logs, table: JoinedTable, reader: Reader, derived: Mapping[str, str]
) -> tuple[Iterable[pa.Table], pa.Table]:
    """Return the table's rows and a row of missing values, both with the columns that are derived from them."""
    alone = logs.model_copy(update={"derive": dict(derived), "where": None, "time": None, "time_format": None})
    reader = reader.evaluating(Expressions.of(alone, [], table.columns, logs.joins[table.join].path), engine)
    assert reader.expressions
    (missing,) = reader.expressions.evaluated([pa.table({FAULT: pa.nulls(1, pa.string())})], lambda: engine.spark)
    return (rows for _, _, rows in reader.logged(lambda: engine.spark)), missing


class TooLargeError(Exception):
    pass


@dataclass
class TablesWriter:
    logs: Logs
    signatures: Signatures
    most_gb: float
    sizes: dict[str, int] = field(default_factory=dict)  # the bytes in a server of what has been read

    def write(self, folder: Path, tables: Iterable[tuple[JoinedTable, Iterable[pa.Table], pa.Table]]) -> None:
        """Each table comes with its rows, and with the one row for the keys that it lacks."""
        written, counts = list[JoinedTable](), dict[str, int]()
        for table, pieces, default in tables:
            keyed = (rows.filter(integers(rows, KEY) != NOBODY) for rows in (self._converted(table, p) for p in pieces))
            measured = (self._measured(table, rows) for rows in chain(keyed, [self._converted(table, default)]))
            rows = pa.concat_tables(measured, promote_options="permissive")
            write_range(rows.take(np.argsort(integers(rows, KEY))), folder, str(table.join), 0)
            written.append(table)
            counts[str(table.join)] = len(rows)
        JoinedTables(tables=written, sizes=list(self.sizes.values())).write(folder / TABLES)
        Contents(ranges=1, since=0, until=0, rows=counts, keys=counts).write(folder / CONTENTS)

    def _converted(self, table: JoinedTable, rows: pa.Table) -> pa.Table:
        """A value that extraction would reject a row for is missing here."""
        join, features = self.logs.joins[table.join], self.signatures.features
        logged = {
            name: logged_column(rows, name, self.logs, join.path) for name in (*join.keys.values(), *table.columns)
        }
        ids = [logged[name].as_ids()[0].cast(pa.string()) for name in join.keys.values()]
        keys = keys_by(table.keys, dict(zip(table.keys, ids, strict=True)))
        values = pa.table({value_column(name): features[name].from_logs(logged[name])[0] for name in table.columns})
        keyed = with_text_ids(values).append_column(KEY, pa.array(keys))
        return keyed.append_column(IDS, pa.StructArray.from_arrays(ids, table.keys))

    def _measured(self, table: JoinedTable, rows: pa.Table) -> pa.Table:
        title, features = ", ".join(table.columns), self.signatures.features
        size = sum(bytes_in_a_server(features[name], whole(rows[value_column(name)])) for name in table.columns)
        self.sizes[title] = self.sizes.get(title, 0) + KEY_BYTES * len(rows) + size
        if sum(self.sizes.values()) > self.most_gb * 1e9:
            raise TooLargeError
        return rows
