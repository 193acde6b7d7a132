"""Reads the rows to score with extraction's code, so that they mean the same as in training."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import pyarrow as pa

from freshrank.errors import InputError
from freshrank.features.base import Feature
from freshrank.features.kinds import Vector
from freshrank.features.lists import IdList, ItemSequence
from freshrank.history.bundle import Bundle, from_the_snapshot
from freshrank.logs.arrays import faults_of, whole
from freshrank.logs.formats import format_of, open_file
from freshrank.logs.listing import Listing
from freshrank.logs.parts import Wanted, stored_types
from freshrank.logs.rejections import Rejection
from freshrank.logs.source import Source
from freshrank.logs.times import needs_spark
from freshrank.logs.values import conformed, require_columns, settled
from freshrank.records.interface import JoinUse
from freshrank.records.schema import Schema
from freshrank.spec import Spec
from freshrank.spec.common import mentioned
from freshrank.spec.features import REQUEST_TIME
from freshrank.spec.logs import Logs, Table
from freshrank_jobs.extract.batches import model_inputs, request_times, times_of, with_text_ids
from freshrank_jobs.extract.engine import Engine
from freshrank_jobs.extract.expressions import TIMESTAMP, Expressions, StartSpark, Step
from freshrank_jobs.extract.joins import Joins, Timeline
from freshrank_jobs.extract.reader import MADE, Inventory, Logged, Reader

# Rows are joined to the newest snapshot of a table, as a request would be.
_LATEST = "9999-12-31"
# What errors call a data frame, and the column that numbers its rows.
FRAME, FRAME_ROW = "the data frame", "__frame_row"
# The model's inputs, as a request carries them, and the columns to keep beside the scores.
Request = tuple[pa.Table, pa.Table]


@dataclass(frozen=True)
class Rows:
    """Some files, and how their rows become a model's inputs. Columns that they lack come from joined tables."""

    reader: Reader
    logs: Logs  # with only the joins and derived columns that are needed
    schema: Schema
    sent: Bundle | None  # has the counters and sequences that callers of the model send
    joined: Sequence[Timeline]
    kept: pa.Schema  # the columns that are passed through, each in one type for all files
    where: str  # names the rows in errors
    is_frame: bool

    @classmethod
    def open(
        cls, listing: Listing, spec: Spec, sent: Bundle | None = None, keep: Sequence[str] = (), is_frame: bool = False
    ) -> Self:
        """If the files hold a data frame, errors do not name them, and requests are expanded into their items."""
        logs, schema, where = spec.logs, Schema.of(spec), FRAME if is_frame else listing.path
        names = _names(schema)
        lists = [name for name in names if isinstance(schema.logged[name], IdList | ItemSequence | Vector)]
        inventory = Inventory(Wanted([*logs.mentioned_columns, *names, *keep], lists))
        reader = inventory.reader(_layout(listing, logs, names), {_LATEST: listing})
        require_columns(reader.columns, keep if reader.parts else (), where)
        kept = pa.schema((name, settled(stored_types(reader.parts, name))) for name in keep)
        if is_frame and logs.expand and logs.expand.shown in reader.columns and "item" not in reader.columns:
            reader = replace(reader, expand=logs.expand)
            kept = pa.schema([*kept, MADE.field("item"), MADE.field("position")])
        present, joined = set(reader.columns), []
        for join in logs.joins:
            if join.keys.keys() <= present and not present.issuperset(names):
                newest = Source(logs).copies(join, [_LATEST])[_LATEST]
                copy = inventory.reader(join, {newest.path: newest})
                added = [name for name in dict.fromkeys(inventory.wanted.names) if name in set(copy.columns) - present]
                joined.append(Timeline(join, JoinUse(added), [copy]))
                present |= set(copy.columns)
        derive = derived_for(logs.derive, names, present)
        require_columns([*present, *derive], names, where)
        logs = logs.model_copy(update={"derive": derive, "where": None, "joins": [table.join for table in joined]})
        return cls(reader, logs, schema, sent, joined, kept, where, is_frame)

    @property
    def result(self) -> pa.Schema:
        return pa.schema([*self.kept, *((label, pa.float64()) for label in self.schema.labels)])

    def shaping(self, engine: Engine) -> Reader:
        """Return the reader with the joins and the derived columns."""
        logs = self.logs
        joins = Joins.of(logs, None, self.joined, engine, ids=()) if self.joined else None
        has_pattern = self.schema.features.time and needs_spark(logs) and logs.time in self.reader.columns
        steps = [Step(TIMESTAMP, "logs.time", logs.time or "")] if has_pattern else []
        expressions = Expressions.of(logs, steps, [*_names(self.schema), logs.time or ""], self.where)
        return replace(self.reader, joins=joins).evaluating(expressions, engine)

    def read(self, start_spark: StartSpark) -> list[Request]:
        """Read every row in this process before any is scored, so that a bad one leaves no half result."""
        return list(self.requests(self.shaping(Engine()).logged(start_spark)))

    def requests(self, logged: Iterable[Logged]) -> Iterator[Request]:
        schema, done = self.schema, dict[object, int]()
        first_splits = {part.file.location: part.split for part in reversed(self.reader.parts)}
        for _, part, rows in logged:
            assert part
            if part.split == first_splits[file := part.file.location]:
                done.setdefault(file, 0)
            inputs, problems = model_inputs(rows, schema, _names(schema), self.logs, self.where)
            if (faults := faults_of(rows, problems)).null_count < len(rows):
                at = faults.is_valid().index(True).as_py()
                # A task that starts in the middle of a file cannot number its rows.
                row = f"Row {done[file] + at + 1} of {file}" if file in done else f"A row of {file}"
                if self.is_frame:
                    row = f"The row at position {rows[FRAME_ROW][at]} of {FRAME}"
                raise InputError(f"{row}: {Rejection.from_code(faults[at].as_py())}. Correct or remove it.")
            if file in done:
                done[file] += len(rows)
            if schema.features.time:  # A row that has no time is scored as of now.
                inputs[schema.inputs[REQUEST_TIME]] = request_times(times_of(rows, self.logs))
            yield self._request(with_text_ids(pa.table(inputs))), pa.table({f.name: _kept(rows, f) for f in self.kept})

    def _request(self, inputs: pa.Table) -> pa.Table:
        features = self.schema.logged
        columns = {name: _as_sent(features[column], inputs[name]) for column, name in self.schema.served_inputs.items()}
        remembered = from_the_snapshot(self.sent, inputs) if self.sent and len(inputs) else {}
        return pa.table(columns | {name: request_column(values) for name, values in remembered.items()})


def request_column(values: Sequence[Any]) -> pa.Array:
    """Convert the values of one input, which are texts, numbers or lists of numbers."""
    first = next(iter(values), "")
    kind = (
        pa.string() if isinstance(first, str) else pa.list_(pa.float32()) if isinstance(first, list) else pa.float32()
    )
    return pa.array(values, kind)


def _as_sent(feature: Feature, values: pa.ChunkedArray) -> pa.Array:
    kind, shape = feature.request_type
    if shape:
        return request_column(feature.as_sent(values.to_pylist()))
    return whole(values).cast(kind, safe=False).fill_null("" if kind == "string" else math.nan)


def _names(schema: Schema) -> list[str]:
    return [name for name in schema.served_inputs if name in schema.features.columns]


def _kept(rows: pa.Table, field: pa.Field) -> pa.Array:
    return (
        conformed(whole(rows[field.name]), field.type)
        if field.name in rows.column_names
        else pa.nulls(len(rows), field.type)
    )


def derived_for(derive: Mapping[str, str], inputs: Collection[str], present: set[str]) -> dict[str, str]:
    """Return those of the derived columns that the inputs rest on, and that the rows do not have already."""
    needed = set(inputs) - present
    for name, expression in reversed(list(derive.items())):
        needed |= set(mentioned([expression])) - present if name in needed else set()
    # One that takes the place of a logged column is worked out from that, as it was in training.
    return {n: source for n, source in derive.items() if n in needed or (n in present and n in mentioned([source]))}


def _layout(listing: Listing, logs: Logs, wanted: list[str]) -> Table:
    """Describe the files by the first one's header if it has one, and otherwise by the layout of the logs."""
    file, plain = listing.files[0], Table(path=listing.path, encoding=logs.encoding)
    if format_of(file, logs.encoding) == "csv":
        for table in (plain.model_copy(update={"delimiter": logs.delimiter}), plain):
            if set(open_file(file, "csv", table, Wanted(wanted)).schema.names) & set(wanted) - {""}:
                return table
    return plain.model_copy(update={"delimiter": logs.delimiter, "columns": logs.columns})
