"""Publishes the joined tables that an export carries, and keeps copies of them for the rows that they will serve."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from freshrank.features.base import Feature
from freshrank.features.keys import NOBODY, keys_by
from freshrank.history.bundle import KEY_BYTES, TABLES, JoinedTables, bytes_in_a_server, too_large, value_column
from freshrank.history.clock import Clock, as_of_now
from freshrank.history.events import CONTENTS, IDS, KEY, Contents, write_range
from freshrank.logs.arrays import FAULT, integers, whole
from freshrank.logs.values import logged_column
from freshrank.records.interface import JoinedTable, Origins, Signatures
from freshrank.records.schema import Schema
from freshrank.spec import Spec
from freshrank.spec.logs import Logs
from freshrank.state.bundles import keep_copy
from freshrank.state.releases import live_snapshot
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
Features = Mapping[str, Feature]


class _TooLargeError(Exception):
    """Its argument has the bytes that each table would take in a server, as far as they have been read."""


def bundle_tables(context: Context, days: Days, cutoff: int) -> str | None:
    """Return the name of the blob with the tables of the run's own day, or None if there is nothing to carry."""
    if context.is_backtest or not days.joined:
        return None
    spec, workspace, clock = days.spec, context.workspace, Clock.of(days.spec)
    source, listings, engine = days.input_files.source, days.input_files.joins, days.inventory.engine
    readers = [files.copy(files.paths[context.day]) for files in days.joined]
    origins = Origins(spec, days.origins(engine.spark).logged, [reader.columns for reader in readers])
    if not (tables := origins.tables()):
        return None
    fingerprints = [listings[table.join].fingerprint for table in tables]
    blob = workspace.blobs[f"tables/{digest(days.input_files.settings, tables, fingerprints, spec.serving.sent)}"]
    if not blob.exists():
        # Once the live model carries the tables, callers may have come to rely on that.
        is_asked_for = bool(spec.features.history_keys or spec.serving.max_bundle_gb or live_snapshot(workspace))
        most_gb = spec.serving.most_gb if is_asked_for else UNASKED_GB
        try:
            with blob.staged() as folder:
                _write_tables(folder, engine, spec, origins, readers, most_gb)
        except _TooLargeError as error:
            if is_asked_for:
                raise too_large(error.args[0], most_gb) from None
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


def _write_tables(
    folder: Path, engine: Engine, spec: Spec, origins: Origins, readers: Sequence[Reader], most_gb: float
) -> None:
    tables, sizes, counts = origins.tables(), Counter[str](), dict[str, int]()
    features = Signatures(Schema.of(spec), tables).features
    for table in tables:
        pieces = []
        for rows in _table_rows(engine, spec.logs, features, table, readers[table.join], origins.derived[table.join]):
            size = sum(bytes_in_a_server(features[name], whole(rows[value_column(name)])) for name in table.columns)
            sizes[", ".join(table.columns)] += KEY_BYTES * len(rows) + size
            if sizes.total() > most_gb * 1e9:
                raise _TooLargeError(sizes)
            pieces.append(rows)
        rows = pa.concat_tables(pieces, promote_options="permissive")
        write_range(rows.take(np.argsort(integers(rows, KEY))), folder, str(table.join), 0)
        counts[str(table.join)] = len(rows)
    JoinedTables(tables=tables, sizes=list(sizes.values())).write(folder / TABLES)
    Contents(ranges=1, since=0, until=0, rows=counts, keys=counts).write(folder / CONTENTS)


def _table_rows(
    engine: Engine, logs: Logs, features: Features, table: JoinedTable, reader: Reader, derived: dict[str, str]
) -> Iterator[pa.Table]:
    """Yield the table's rows that have a key, with their derived columns, and then one for the keys that it lacks."""
    join = logs.joins[table.join]

    def converted(rows: pa.Table) -> pa.Table:
        """A value that extraction would reject a row for is missing here."""
        logged = {name: logged_column(rows, name, logs, join.path) for name in (*join.keys.values(), *table.columns)}
        ids = [logged[name].as_ids()[0].cast(pa.string()) for name in join.keys.values()]
        keys = keys_by(table.keys, dict(zip(table.keys, ids, strict=True)))
        values = pa.table({value_column(name): features[name].from_logs(logged[name])[0] for name in table.columns})
        keyed = with_text_ids(values).append_column(KEY, pa.array(keys))
        return keyed.append_column(IDS, pa.StructArray.from_arrays(ids, table.keys))

    alone = logs.model_copy(update={"derive": derived, "where": None, "time": None, "time_format": None})
    reader = reader.evaluating(Expressions.of(alone, [], table.columns, join.path), engine)
    assert reader.expressions
    (missing,) = reader.expressions.evaluated([pa.table({FAULT: pa.nulls(1, pa.string())})], engine.spark)
    for rows in (converted(rows) for _, _, rows in reader.logged(engine.spark)):
        yield rows.filter(integers(rows, KEY) != NOBODY)
    yield converted(missing)
