"""Left-joins tables to logged rows, in Arrow. Keys match as ids, so the integer 42 finds the text "42"."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import pyarrow as pa

from freshrank.data_checks.joins import CHANGED, HINDSIGHT, KEY_HASH, MATCHED, NEWEST
from freshrank.features.keys import Keys
from freshrank.features.remembered import NOBODY
from freshrank.history.clock import Clock
from freshrank.logs.column_types import settled
from freshrank.logs.faults import Problem, faults_of, whole, with_columns
from freshrank.logs.files import FAULT
from freshrank.logs.ids import ENCODED
from freshrank.logs.parts import stored_types
from freshrank.logs.times import NO_TIME, Micros, as_micros, needs_spark
from freshrank.periods import Period
from freshrank.records.column_origins import JoinUse
from freshrank.records.row_hashes import mixed
from freshrank.spec.logs import Logs
from freshrank_jobs.extract.engine import DRIVER_BYTES, Engine
from freshrank_jobs.extract.keyed_tables import FOUND, Indexer, KeyedTable, by_group, key_hashes
from freshrank_jobs.extract.reading import Reader
from freshrank_jobs.extract.table_copies import Choice, Timeline

# Spark gives the joins each row's time in this column, if the time is derived or is written in a pattern.
JOIN_TIME = "__join_time"
# Tables whose files are no larger than this travel with the tasks.
TRAVELLING_BYTES = DRIVER_BYTES
# Rows are joined so many at a time that the joined columns take about this much.
JOINED_BYTES = 128 << 20
KeysOf = Callable[[pa.Table], tuple[Keys, list[Problem]]]


@dataclass(frozen=True)
class Lookup:
    """One of the spec's joins, with the copies of its table that the rows need."""

    number: int
    keys: KeysOf
    use: JoinUse
    columns: pa.Schema  # those that it adds
    choices: Sequence[Choice]
    tables: Sequence[KeyedTable]

    def apply(self, rows: pa.Table, time: Micros) -> pa.Table:
        """Add the joined columns, and those from which the checks of the table learn what the join did."""
        (keys, problems), use = self.keys(rows), self.use
        since, newest, served, has_hindsight = map(np.array, zip(*self.choices, strict=True))
        chosen = np.searchsorted(since[1:], time, "right")
        newest, served, has_key = newest[chosen], served[chosen], keys != NOBODY
        columns = self._find(keys, newest, [*self.columns.names, FOUND])
        older = {} if (newest == served).all() else self._find(keys, served, sorted(use.served))
        checked = {f"{MATCHED}{self.number}": pa.array(np.asarray(columns.pop(FOUND).is_valid()), mask=~has_key)}
        for name in sorted(use.served):
            checked[NEWEST + name] = columns[name]
            checked[CHANGED + name] = pa.repeat(name in older and not _same(older[name], columns[name]), len(rows))
        columns |= older
        for kind, names, copy, is_tested in (
            ("newest", set(use.suspects) - set(use.served), newest, has_key),
            ("served", set(use.suspects) & set(use.served), served, has_key & has_hindsight[chosen]),
        ):
            if names:  # A key counts as another in each copy, where it has other values.
                hashes = pa.array(keys ^ mixed(copy).view(np.int64), mask=~is_tested)
                fields = [hashes, *(columns[name] for name in sorted(names))]
                checked[f"{HINDSIGHT}{kind}_{self.number}"] = pa.StructArray.from_arrays(
                    fields, [KEY_HASH, *sorted(names)]
                )
        faults = {FAULT: faults_of(rows, problems)} if any(lost.any() for lost, _ in problems) else {}
        return with_columns(rows, columns | checked | faults)

    def _find(self, keys: Keys, copies: Keys, names: list[str]) -> dict[str, pa.Array]:
        found = by_group(copies, lambda copy, at: self.tables[copy].find(keys[at], names))
        return {name: whole(found[name]) for name in names}


@dataclass(frozen=True)
class Joins:
    logs: Logs
    clock: Clock | None  # None if no row's copy depends on its time
    lookups: Sequence[Lookup]
    size: int = 0  # the bytes of the tables' files

    @classmethod
    def of(
        cls,
        logs: Logs,
        clock: Clock | None,
        timelines: Sequence[Timeline],
        engine: Engine,
        ids: Collection[str],
        sample: Reader | None = None,
    ) -> "Joins":
        """Index the tables, with the text columns `ids` encoded. For a `sample`, a large table keeps only its keys."""
        size, lookups = sum(copy.size for timeline in timelines for copy in timeline.copies), []
        is_small = size <= TRAVELLING_BYTES
        engine = Engine() if is_small or not engine.scratch else engine
        for number, (join, use, copies, choices) in enumerate(timelines):
            names = use.columns
            keys = partial(key_hashes, join=join, names=list(join.keys), logs=logs)
            only = None if is_small or not sample else _sampled_keys(sample, join.keys, keys)
            newest = {choice.newest for choice in choices}
            given = {at: [n for n in names if at in newest or n in use.served] for at in range(len(copies))}
            columns = pa.schema((n, _type(n, [copies[at] for at in given if n in given[at]], ids)) for n in names)
            schemas = [pa.schema(map(columns.field, given[at])) for at in given]
            tables = [Indexer(logs, join, *pair, only).run(engine) for pair in zip(copies, schemas, strict=True)]
            lookups.append(Lookup(number, keys, use, columns, choices, tables))
        return cls(logs, clock, lookups, size)

    @cached_property
    def columns(self) -> pa.Schema:
        return pa.schema(field for lookup in self.lookups for field in lookup.columns)

    @cached_property
    def schema(self) -> pa.Schema:
        """Return all the columns that the joins add, with those for the checks."""
        return self._joined(pa.table({FAULT: pa.nulls(1)}), np.zeros(1, np.int64)).schema.remove(0)

    @property
    def needs_time(self) -> bool:
        return any(len(lookup.choices) > 1 for lookup in self.lookups)

    @property
    def inputs(self) -> list[str]:
        """List the logged columns that the joins look at."""
        names = [*(key for join in self.logs.joins for key in join.keys), *[self.logs.time] * self.needs_time]
        return [name for name in names if name and name not in self.columns.names]

    @property
    def needs_spark(self) -> bool:
        """Say whether a row's copy depends on a time that only Spark can give, in JOIN_TIME."""
        return self.needs_time and (needs_spark(self.logs) or self.logs.time in self.logs.derive)

    def apply(self, rows: pa.Table, period: Period) -> Iterator[pa.Table]:
        row_bytes = sum(max(table.row_bytes for table in lookup.tables) for lookup in self.lookups)
        for start in range(0, len(rows), step := int(JOINED_BYTES / (row_bytes + 1)) + 1):
            piece = rows.slice(start, step)
            yield self._joined(piece, self._times(piece, period))

    def _joined(self, rows: pa.Table, time: Micros) -> pa.Table:
        for lookup in self.lookups:
            rows = lookup.apply(rows, time)
        return rows

    def _times(self, rows: pa.Table, period: Period) -> Micros:
        """Return each row's time within its period, or the period's last moment if it has none."""
        logs, time = self.logs, np.full(len(rows), NO_TIME)
        if not (self.clock and self.needs_time):
            return time
        first, last = self.clock.start(period), self.clock.end(period) - 1
        if JOIN_TIME not in rows.column_names and logs.time in self.columns.names:
            rows = self._joined(rows, np.full(len(rows), last))
        if (name := JOIN_TIME if JOIN_TIME in rows.column_names else logs.time) in rows.column_names:
            time = as_micros(whole(rows[name]), logs)
        return np.where(time == NO_TIME, last, time.clip(first, last)) if logs.by_day else time


def _type(name: str, copies: Iterable[Reader], ids: Collection[str]) -> pa.DataType:
    kind = settled(stored for copy in copies for stored in stored_types(copy.parts, name))
    return ENCODED if kind == pa.string() and name in ids else kind


def _sampled_keys(sample: Reader, names: Collection[str], keys: KeysOf) -> pa.Array | None:
    if not set(names) <= set(sample.columns):
        return None
    tables = sample.read(range(len(sample.parts)), list(names))
    return pa.array(np.concatenate([[NOBODY], *(keys(rows)[0] for _, rows in tables)]))


def _same(first: pa.Array, second: pa.Array) -> bool:
    return bool(
        first.cast(pa.string()).equals(second.cast(pa.string())) if first.type == ENCODED else first.equals(second)
    )
