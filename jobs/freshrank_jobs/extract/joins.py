"""Left-joins tables to logged rows, in Arrow. Keys match as ids, so the integer 42 finds the text "42"."""

import logging
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, groupby
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from freshrank.errors import InputError
from freshrank.features.keys import NOBODY, Keys, keys_by
from freshrank.history.clock import Clock, TableCopy, as_of_now, copies_by_time, served_spells
from freshrank.logs.arrays import ENCODED, FAULT, LINE, Problem, faults_of, whole, with_columns
from freshrank.logs.input_files import InputFiles, joined_days
from freshrank.logs.parts import stored_types
from freshrank.logs.rejections import Reason, Rejection
from freshrank.logs.times import NO_TIME, Micros, as_micros, needs_spark
from freshrank.logs.values import conformed, logged_column, require_columns, settled
from freshrank.periods import Period
from freshrank.records.interface import JoinUse
from freshrank.records.row_hashes import mixed
from freshrank.spec import Spec
from freshrank.spec.logs import Join, Logs, Table
from freshrank_jobs.extract.engine import DRIVER_BYTES, Engine
from freshrank_jobs.extract.join_checks import CHANGED, HINDSIGHT, KEY_HASH, MATCHED, NEWEST
from freshrank_jobs.extract.keyed_tables import KEY, KeyedTable, by_group
from freshrank_jobs.extract.reader import Inventory, Reader

log = logging.getLogger("freshrank")
# Spark gives the joins each row's time in this column, if the time is derived or is written in a pattern.
JOIN_TIME = "__join_time"
# Tables whose files are no larger than this travel with the tasks.
TRAVELLING_BYTES = DRIVER_BYTES
# Rows are joined so many at a time that the joined columns take about this much.
JOINED_BYTES = 128 << 20


class Choice(NamedTuple):
    """The numbers of the copies that rows get, from `since` until the next choice."""

    since: int = 0
    newest: int = 0  # the copy of the rows' own day
    served: int = 0
    has_hindsight: bool = False  # the served copy is younger than the rows


class Timeline(NamedTuple):
    join: Join
    use: JoinUse
    copies: Sequence[Reader]
    choices: Sequence[Choice] = (Choice(),)


class TableFiles(NamedTuple):
    """The newest copy of a joined table for each period."""

    reader: Reader  # its `days` are the paths
    paths: Mapping[Period, str]

    @classmethod
    def open(cls, spec: Spec, join: Join, inventory: Inventory, files: InputFiles, periods: Collection[Period]) -> Self:
        listings = files.source.copies(join, joined_days(spec, files.source, join, files.day, periods))
        if spec.logs.by_day and (lacking := [period for period, listing in listings.items() if not listing.files]):
            log.warning("%s has nothing for %s or earlier, so its columns are missing there", join.path, max(lacking))
        reader = _unlimited(inventory).reader(join, {listing.path: listing for listing in listings.values()})
        require_columns(reader.columns, list(join.keys.values()), join.path)
        return cls(reader, {period: listing.path for period, listing in listings.items()})

    def copy(self, path: str) -> Reader:
        return self.reader.only([at for at, day in enumerate(self.reader.days) if day == path])

    def timeline(
        self,
        spec: Spec,
        number: int,
        use: JoinUse,
        files: InputFiles,
        inventory: Inventory,
        kept: Sequence[TableCopy],
        days: Collection[Period] | None,
    ) -> Timeline:
        """`kept` has the copies that earlier runs took, and `days` the rows' periods if those are known."""
        join, clock, source = spec.logs.joins[number], Clock.of(spec), files.source
        dates = [date for date in source.periods(join) if date[:10] <= files.day[:10]]
        kept = [copy for copy in kept if {*use.served, *join.keys.values()} <= set(copy.columns)]
        current = as_of_now(clock, files.joins[number].fingerprint, clock.end(files.day))
        spells = served_spells(clock, kept, dates, current) if use.served else []
        copies, choices = dict[str, Reader](), list[Choice]()
        for since, newest, spell in copies_by_time(clock, self.paths, spells, days):
            copies[newest], served, has_hindsight = self.copy(newest), newest, spell.has_hindsight
            if (name := spell.copy.path) and spell.copy.fingerprint != current.fingerprint:
                listing = source.copies(join, [name])[name] if name in dates else source.lister.listing(name)
                if name not in dates and not listing.files:  # The newest copy stands in for one that has been lost.
                    has_hindsight = True
                elif (served := listing.path) not in copies:
                    table = join if name in dates else Table(path=join.path, format="parquet")
                    copies[served] = _unlimited(inventory).reader(table, {served: listing})
            choices.append(Choice(since, list(copies).index(newest), list(copies).index(served), has_hindsight))
        distinct = [next(alike) for _, alike in groupby(choices, lambda choice: choice._replace(since=0))]
        return Timeline(join, use, list(copies.values()), distinct)


def _unlimited(inventory: Inventory) -> Inventory:
    return replace(inventory, wanted=replace(inventory.wanted, rows=None))


@dataclass(frozen=True)
class Lookup:
    """One of the spec's joins, with the copies of its table that the rows need."""

    logs: Logs
    join: Join
    use: JoinUse
    choices: Sequence[Choice]
    columns: pa.Schema  # those that it adds
    tables: Sequence[KeyedTable] = ()

    @classmethod
    def of(cls, logs: Logs, timeline: Timeline, engine: Engine, ids: Collection[str], sample: Reader | None) -> Self:
        join, use, copies, choices = timeline
        parts = [part for copy in copies for part in copy.parts]
        kinds = {name: settled(stored_types(parts, name)) for name in use.columns}
        kinds |= {name: ENCODED for name in ids if kinds.get(name) == pa.string()}
        lookup, only = cls(logs, join, use, choices, pa.schema(kinds)), None
        if sample and set(join.keys) <= set(sample.columns):
            sampled = sample.read(range(len(sample.parts)), list(join.keys))
            only = pa.chunked_array([lookup._keys(rows, join.keys)[0] for _, rows in sampled], pa.int64())
        read, refusal = partial(lookup._keyed, only), lookup._repeated
        tables = [KeyedTable.of(engine, copy, lookup.columns, read, refusal) for copy in copies]
        return replace(lookup, tables=tables)

    def apply(self, rows: pa.Table, time: Micros, number: int) -> pa.Table:
        """Add the joined columns, and those from which the table's checks learn what the join did."""
        (keys, problems), use = self._keys(rows, self.join.keys), self.use
        since, newest, served, has_hindsight = map(np.array, zip(*self.choices, strict=True))
        chosen = np.searchsorted(since[1:], time, "right")
        newest, served, has_key = newest[chosen], served[chosen], keys != NOBODY
        columns = self._find(keys, newest, [*self.columns.names, KEY])
        older = {} if (newest == served).all() else self._find(keys, served, sorted(use.served))
        marks = {f"{MATCHED}{number}": pa.array(np.asarray(columns.pop(KEY).is_valid()), mask=~has_key)}
        for name in sorted(use.served):
            is_changed = name in older and _decoded(older[name]) != _decoded(columns[name])
            marks |= {NEWEST + name: columns[name], CHANGED + name: pa.repeat(is_changed, len(rows))}
        columns |= older
        for kind, names, copies, is_tested in (
            ("newest", sorted(set(use.suspects) - set(use.served)), newest, has_key),
            ("served", sorted(set(use.suspects) & set(use.served)), served, has_key & has_hindsight[chosen]),
        ):
            if names:  # A key counts as another in each copy, where it has other values.
                fields = [pa.array(keys ^ mixed(copies).view(np.int64), mask=~is_tested), *map(columns.get, names)]
                marks[f"{HINDSIGHT}{kind}_{number}"] = pa.StructArray.from_arrays(fields, [KEY_HASH, *names])
        faults = {FAULT: faults_of(rows, problems)} if any(lost.any() for lost, _ in problems) else {}
        return with_columns(rows, columns | marks | faults)

    def _find(self, keys: Keys, copies: Keys, names: list[str]) -> dict[str, pa.Array]:
        values = by_group(copies, lambda copy, at: self.tables[copy].find(keys[at], names))
        return {name: whole(values[name]) for name in names}

    def _keys(self, rows: pa.Table, names: Iterable[str]) -> tuple[Keys, list[Problem]]:
        """Hash the key that is in these columns as an export does, and say which rows' ids have lost digits."""
        ids, problems = zip(*(logged_column(rows, n, self.logs, self.join.path).as_ids() for n in names), strict=True)
        return keys_by(list(self.join.keys), dict(zip(self.join.keys, ids, strict=True))), list(chain(*problems))

    def _keyed(self, only: pa.ChunkedArray | None, copy: Reader) -> Iterator[pa.Table]:
        """Yield the rows of a copy that have a key, or `only` one of these. An unreadable row is refused."""
        for part, rows in copy.read(range(len(copy.parts)), [*self.join.keys.values(), *self.columns.names]):
            keys, problems = self._keys(rows, self.join.keys.values())
            if len(faults := (all_faults := faults_of(rows, problems)).drop_null()):
                file, rejection = copy.parts[part].file.location, Rejection.from_code(faults[0].as_py())
                if rejection.reason is Reason.MALFORMED:
                    line = rows[LINE].filter(all_faults.is_valid())[0].as_py()
                    raise InputError(f"{file} has a malformed line: {line!r:.200}. Repair it, or check `delimiter`.")
                raise InputError(f"{file} has a row in which {rejection}. {rejection.remedy}.")
            is_kept = (keys != NOBODY) & (only is None or np.asarray(pc.is_in(keys, only)))
            rows = rows if is_kept.all() else rows.filter(is_kept)
            values = [_typed(whole(rows[field.name]), field.type, self.logs.timezone) for field in self.columns]
            yield pa.table([*values, keys[is_kept]], [*self.columns.names, KEY])

    def _repeated(self, copy: Reader, key: int, count: int) -> InputError:
        tables = copy.read(range(len(copy.parts)), names := list(self.join.keys.values()))
        rows = next(filter(len, (rows.filter(self._keys(rows, names)[0] == key) for _, rows in tables)))
        ids = (f"{name} is {str(logged_column(rows, name, self.logs, '').as_ids()[0][0])!r}" for name in names)
        return InputError(
            f"{copy.days[0]} has {count} rows whose {' and '.join(ids)}, and a join would repeat logged rows. "
            "Keep one row for each key."
        )


@dataclass(frozen=True)
class Joins:
    logs: Logs
    clock: Clock | None  # None if no row's copy depends on its time
    lookups: Sequence[Lookup]
    size: int  # the bytes of the tables' files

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
        size = sum(copy.size for timeline in timelines for copy in timeline.copies)
        if size <= TRAVELLING_BYTES:
            engine, sample = Engine(), None
        engine = engine if engine.scratch else Engine()
        return cls(logs, clock, [Lookup.of(logs, timeline, engine, ids, sample) for timeline in timelines], size)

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
        for number, lookup in enumerate(self.lookups):
            rows = lookup.apply(rows, time, number)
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


def _typed(values: pa.Array, kind: pa.DataType, zone: str) -> pa.Array:
    if kind == ENCODED and values.type != ENCODED:
        return conformed(values, pa.string()).dictionary_encode()
    return conformed(values, kind, zone)


def _decoded(values: pa.Array) -> pa.Array:
    return values.dictionary_decode() if values.type == ENCODED else values
