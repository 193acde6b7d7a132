"""Publishes the joined tables that an export carries, and keeps copies of them for the rows that they will serve."""

import logging
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from freshrank.history.bundle import too_large
from freshrank.history.clock import Clock
from freshrank.history.copies import as_of_now
from freshrank.history.joined_tables import TablesWriter, TooLargeError
from freshrank.logs.files import FAULT
from freshrank.records.column_origins import Origins
from freshrank.records.schema import Schema
from freshrank.records.signatures import JoinedTable, Signatures
from freshrank.spec.logs import Logs
from freshrank.state.snapshots import live_snapshot
from freshrank.state.table_copies import keep_copy
from freshrank.storage.documents import digest
from freshrank_jobs.context import Context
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
        rows = ((t, *_rows(engine, spec.logs, t, readers[t.join], origins.derived[t.join])) for t in tables)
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


def _rows(
    engine: Engine, logs: Logs, table: JoinedTable, reader: Reader, derived: Mapping[str, str]
) -> tuple[Iterable[pa.Table], pa.Table]:
    """Return the table's rows and a row of missing values, both with the columns that are derived from them."""
    alone = logs.model_copy(update={"derive": dict(derived), "where": None, "time": None, "time_format": None})
    reader = reader.evaluating(Expressions.of(alone, [], table.columns, logs.joins[table.join].path), engine)
    assert reader.expressions
    (missing,) = reader.expressions.evaluated([pa.table({FAULT: pa.nulls(1, pa.string())})], lambda: engine.spark)
    return (rows for _, _, rows in reader.logged(lambda: engine.spark)), missing
