"""Encodes a task's logged rows as batches, each of one day.

A row's values become the model's inputs and labels, or it gets a reason to be rejected. A row that is kept also gets
its place, its id and its hashes.
"""

import json
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from freshrank.errors import InputError
from freshrank.features.keys import salt
from freshrank.labels.kinds import labels_named
from freshrank.logs.arrays import (
    ENCODED,
    LINE,
    POSITION,
    Mask,
    Problem,
    column_or_nulls,
    faults_of,
    gathered,
    mask,
    runs,
    share_of_a_read,
    whole,
    with_columns,
)
from freshrank.logs.parts import Part
from freshrank.logs.rejections import Reason, Rejection
from freshrank.logs.times import NO_TIME, Micros, as_micros, day_numbers, look_like_dates
from freshrank.logs.values import LoggedColumn, as_signs, logged_column
from freshrank.periods import Period
from freshrank.records.row_hashes import CONTENT, LISTED, Hashes, fingerprints, mixed, row_hashes, with_feature_hashes
from freshrank.records.schema import GROUP, IDENTITY_BITS, REQUEST, ROW_ID, WEIGHT, Schema, label_column, segment_column
from freshrank.records.shards import served_columns
from freshrank.spec import Spec
from freshrank.spec.common import LIST_ITEMS, SEGMENT_CHARACTERS
from freshrank.spec.features import REQUEST_TIME
from freshrank.spec.logs import Logs
from freshrank_jobs.extract.expressions import TIMESTAMP
from freshrank_jobs.extract.reader import Logged
from freshrank_jobs.extract.slices import PLACE, POSITION_BITS, TIME, Splits

MAX_WEIGHT = 1e9
QUERY = "the query's result"
_PART = "__batch_part"
# For each label, the rows in which it is written as -1.
Minus = dict[str, Mask]


@dataclass(frozen=True)
class Batcher:
    """Gathers a task's tables, parts them by day, and converts them."""

    spec: Spec
    where: str  # describes the logs in errors
    splits: Splits
    only: Collection[Period] | None = None  # the days to keep of a log that holds many
    from_joins: Collection[str] = ()  # the columns that may come from another table

    def batches(self, tables: Iterable[Logged]) -> Iterator["Batch"]:
        spec, schema = self.spec, Schema.of(self.spec)
        for period, parts, logged in _gathered(tables):
            times = times_of(logged, spec.logs)
            for day, rows, time in [(period, logged, times)] if spec.logs.by_day else self._by_day(logged, times):
                converted = _convert(rows, spec, schema, self.where, time)
                yield Batch(spec, day, parts, rows, *converted, time, self.splits, self.from_joins)

    def _by_day(self, rows: pa.Table, time: Micros) -> Iterator[tuple[Period | None, pa.Table, Micros]]:
        numbers = day_numbers(time, self.spec.logs.timezone)
        order = np.argsort(numbers, kind="stable")
        for start, stop in runs(numbers[order]):
            day, taken = day_name(numbers[order[start]]), order[start:stop]
            if day is None or self.only is None or day in self.only:
                is_unbroken = taken[-1] - taken[0] + 1 == len(taken)
                piece = rows.slice(taken[0], len(taken)) if is_unbroken else rows.take(taken)
                yield day, piece, time[taken] if day else np.full(len(taken), NO_TIME)


@dataclass(frozen=True)
class Batch:
    """Converted rows of one day. Unless its name says otherwise, each array has only the rows that are kept."""

    spec: Spec
    day: Period | None  # None for rows that have no time, in a log that holds many days
    parts: Sequence[Part]  # a query's rows have none
    logged: pa.Table  # all rows
    all_values: pa.Table
    faults: pa.Array  # for each row, the code of the reason to set it aside, or null
    minus: Minus  # of all rows
    all_times: Micros
    splits: Splits
    from_joins: Collection[str]

    @cached_property
    def is_kept(self) -> NDArray[np.bool_]:
        return mask(self.faults.is_null())

    @cached_property
    def values(self) -> pa.Table:
        return self.all_values if self.is_kept.all() else self.all_values.filter(self.is_kept)

    @cached_property
    def time(self) -> NDArray[np.int64]:
        return self.all_times[self.is_kept]

    @cached_property
    def rows(self) -> pa.Table:
        """Return the values with all else that duplicates, slices and shards need."""
        logs = self.spec.logs
        names = dict.fromkeys(filter(None, [logs.id, *(LISTED if logs.expand else ())]))
        ids = {n: logged_column(self.logged, n, logs, "the logs").singles().filter(self.is_kept) for n in names}
        places = self.by_part([self.splits.number(*split) << POSITION_BITS for split in self.origins]) | self.position
        columns = fingerprints(self.spec, pa.table(ids), self.values, self.time, self._hashes[1])
        columns |= {TIME: self.time, PLACE: places, CONTENT: self.hashes, ROW_ID: self._ids()}
        return with_columns(self._without_nulls, columns | ({} if self.requests is None else {REQUEST: self.requests}))

    @cached_property
    def requests(self) -> pa.Array | None:
        """Where the spec names no request, each row that was expanded is one."""
        if self.spec.request:
            return whole(self.values[REQUEST])
        if not (self.parts and self.spec.logs.expand):
            return None
        seeds = [salt(*map(str, (self.day, *split))) for split in self.origins]
        return pa.array(self.position // LIST_ITEMS ^ self.by_part(seeds))

    @property
    def hashes(self) -> Hashes:
        return self._hashes[0]

    @cached_property
    def position(self) -> NDArray[np.int64]:
        """Return each row's position in its split. A query's rows have none, so a hash of each stands in."""
        if self.parts:
            return np.asarray(self.logged[POSITION])[self.is_kept]
        return (self.hashes >> np.uint64(64 - POSITION_BITS)).astype(np.int64)

    @cached_property
    def seeded(self) -> NDArray[np.int64]:
        """Return a number that tells the rows of all splits apart."""
        return self.position ^ self.by_part([salt(file, str(block)) for file, block in self.origins])

    @property
    def origins(self) -> list[tuple[str, int]]:
        return [(part.name, part.split.block) for part in self.parts] or [Splits.OF_A_QUERY]

    @cached_property
    def part_numbers(self) -> NDArray[np.int32]:
        return np.asarray(self.logged[_PART])[self.is_kept]

    def by_part(self, numbers: Sequence[int]) -> NDArray[np.int64]:
        """Given a number for each of `origins`, return that of each row."""
        return np.array(numbers, np.int64)[self.part_numbers if len(numbers) > 1 else 0]

    def as_logged(self, rows: NDArray[np.intp]) -> Iterator[tuple[str, str]]:
        """Yield each of these rows' file, and its line if that could not be parsed or else its used columns in JSON."""
        for row in self.logged.take(rows).to_pylist():
            used = {name: value for name, value in row.items() if value is not None and not name.startswith("__")}
            text = row.get(LINE) or json.dumps(used, default=str, ensure_ascii=False, separators=(",", ":"))
            yield str(self.parts[row[_PART]].file.location if self.parts else QUERY), text

    @cached_property
    def _without_nulls(self) -> pa.Table:
        """Numbers are far quicker to hash and to shuffle with NaN in place of null."""
        numbers = (field.name for field in self.values.schema if field.type == pa.float32())
        return with_columns(self.values, {name: pa.array(self.values[name].to_numpy()) for name in numbers})

    @cached_property
    def _hashes(self) -> tuple[Hashes, Hashes]:
        return with_feature_hashes(self._without_nulls, self.time, list(map(label_column, self.spec.labels)))

    def _ids(self) -> NDArray[np.int64]:
        """A row's id rests on its time and its place. A query's rests on all that a metric sees of the row."""
        order, rest = mixed(self.seeded ^ mixed(self.time).view(np.int64)), np.uint64(64 - IDENTITY_BITS)
        if self.parts:
            return (order >> rest).view(np.int64)
        seen = [n for n in self.values.column_names if n in (GROUP, REQUEST) or n.startswith(label_column(""))]
        identity = row_hashes(self.values.select(seen), self.time) >> rest
        return (order >> IDENTITY_BITS << IDENTITY_BITS | identity).view(np.int64)


def _convert(rows: pa.Table, spec: Spec, schema: Schema, where: str, times: Micros) -> tuple[pa.Table, pa.Array, Minus]:
    """Return a batch's `all_values`, `faults` and `minus`."""

    def computed_or(role: str, source: str) -> pa.Array:
        return column_or_nulls(rows, computed(role) if computed(role) in rows.column_names else source)

    values, problems = model_inputs(rows, schema, spec.features.columns, spec.logs, where)
    if spec.features.time:
        values[schema.inputs[REQUEST_TIME]] = request_times(times)
    extras = {segment_column(number): name for number, name in enumerate(spec.segments)}
    units = {target: name for target, name in ((GROUP, spec.group), (REQUEST, spec.request)) if name}
    for target, name in (units | extras).items():
        values[target], unusable = logged_column(rows, name, spec.logs, where).as_ids()
        problems += unusable
        if target in extras and values[target].type != pa.int64():  # Segments are named in manifests and reports.
            too_long = mask(pc.greater(pc.utf8_length(values[target].cast(pa.string())), SEGMENT_CHARACTERS))
            problems.append((too_long, Rejection(Reason.TOO_LONG, name, SEGMENT_CHARACTERS)))
    problems.append((times == NO_TIME, Rejection(Reason.NOT_A_TIME, str(spec.logs.time))))
    minus = {}
    for label, (name, source) in zip(labels_named(spec.labels), spec.labels.items(), strict=True):
        logged = computed_or(label_column(name), source)
        stored, unusable_label, minus[name] = label.from_logs(_single_label(logged, f"The label {name} ({source})"))
        values[label_column(name)] = pa.array(stored)
        problems.append((unusable_label, Rejection(Reason.BAD_LABEL, name)))
    if spec.weight:
        column = LoggedColumn(spec.weight, computed_or(WEIGHT, spec.weight), spec.logs, where)
        weights = (values.setdefault(WEIGHT, column.as_numbers()[0])).to_numpy(zero_copy_only=False)
        problems.append((~((weights >= 0) & (weights <= MAX_WEIGHT)), Rejection(Reason.BAD_WEIGHT)))
    if spec.logs.served_version:
        names = spec.logs.served_version, spec.logs.served_score or ""
        versions, scores = (logged_column(rows, name, spec.logs, where).singles() for name in names)
        values |= served_columns(versions, scores, times, spec.logs)
    ids = {*units, *extras, *(schema.inputs[name] for name in (*spec.features.categorical, *spec.features.keys_only))}
    values |= {name: values[name].dictionary_encode() for name in ids if values[name].type == pa.string()}
    return pa.table(values), faults_of(rows, problems), minus


def model_inputs(
    rows: pa.Table, schema: Schema, names: Iterable[str], logs: Logs, where: str
) -> tuple[dict[str, pa.Array], list[Problem]]:
    """Return the model's input for each named column, and which rows' inputs are unusable."""
    inputs, problems = {}, list[Problem]()
    for name in names:
        inputs[schema.inputs[name]], unusable = schema.logged[name].from_logs(logged_column(rows, name, logs, where))
        problems += unusable
    return inputs, problems


def computed(role: str) -> str:
    """Name the column in which Spark gives the value of a label's or the weight's expression."""
    return f"_{role}"


def request_times(times: Micros) -> pa.Array:
    return pa.array(times // 1_000_000, mask=times == NO_TIME)


def with_text_ids(values: pa.Table) -> pa.Table:
    """Write the ids that were left as integers or dictionaries in the form that a request carries."""
    ids = pa.int64(), ENCODED
    return values.cast(pa.schema(f.with_type(pa.string()) if f.type in ids else f for f in values.schema))


def label_signs(values: pa.Array, role: str) -> NDArray[np.float64]:
    """Read a label's column as 1, 0 or -1. Any other value becomes NaN."""
    return as_signs(_single_label(values, role))


def _single_label(values: pa.Array, role: str) -> pa.Array:
    if pa.types.is_nested(values.type) or pa.types.is_temporal(values.type):
        expand = " For a list of clicked items, use logs.expand." * pa.types.is_list(values.type)
        raise InputError(f"{role} gives {values.type!s:.80}. Make it true or false.{expand}")
    return values


def times_of(rows: pa.Table, logs: Logs) -> NDArray[np.int64]:
    """Return each row's time. Numbers that are nearly all dates in disguise are no times, unless the spec says how."""
    if logs.time is None:
        return np.zeros(len(rows), np.int64)
    name = TIMESTAMP if TIMESTAMP in rows.column_names else logs.time
    values = rows[name].combine_chunks() if name in rows.column_names else pa.nulls(len(rows))
    time = as_micros(values, logs)
    if logs.time_format is not None or pa.types.is_temporal(values.type):
        return time
    doubtful = look_like_dates(time)
    return np.where(doubtful, NO_TIME, time) if doubtful.any() and doubtful[time != NO_TIME].mean() > 0.99 else time


def rows_by_day(rows: pa.Table, logs: Logs) -> Counter[Period | None]:
    """Count the rows of each day, and under None those that have no time."""
    numbers, counts = np.unique(day_numbers(times_of(rows, logs), logs.timezone), return_counts=True)
    return Counter(dict(zip(map(day_name, numbers), counts.tolist(), strict=True)))


def day_name(number: np.integer) -> Period | None:
    return None if number == NO_TIME else str(np.datetime64(int(number), "D"))


def _gathered(tables: Iterable[Logged]) -> Iterator[tuple[Period, list[Part], pa.Table]]:
    """Join the tables of small files, since each later step has a cost for every table. Malformed lines stay apart."""

    def layout(numbered: tuple[int, Logged]) -> object:
        number, (period, part, rows) = numbered
        return period, rows.schema, part and LINE in rows.column_names and number

    for _, alike in groupby(enumerate(tables), layout):
        for held in gathered((logged for _, logged in alike), lambda logged: share_of_a_read(logged[2])):
            periods, parts, pieces = zip(*held, strict=True)
            numbers = np.repeat(np.arange(len(held), dtype=np.int32) * bool(parts[0]), list(map(len, pieces)))
            yield periods[0], list(filter(None, parts)), pa.concat_tables(pieces).append_column(_PART, [numbers])
