"""The spec's expressions: the type that each use gives a column, and their values where Arrow can compute them."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import ROUND_HALF_UP, Context, Decimal, InvalidOperation
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from freshrank.logs.arrays import FAULT, faults_of, mask, whole, with_columns
from freshrank.logs.rejections import FILTERED, Reason, Rejection
from freshrank.logs.values import MISSING_NUMBERS, as_ids, as_text, conformed, plain, plain_numbers, settled
from freshrank.spec.common import mentioned
from freshrank.spec.logs import Logs
from freshrank.spec.sql import parse, sees_other_rows, uses
from freshrank_jobs.extract.plain_sql import NotPlainError, as_truths, evaluate, truth

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

# These columns have the value of `logs.where`, and the time if it is written in a pattern.
KEPT, TIMESTAMP = "__kept", "__timestamp"
# The type that a text column gets for each kind of use.
CONVERTED = {"id": pa.string(), "cast": pa.string(), "number": pa.decimal128(38, 18), "truth": pa.bool_()}
StartSpark = Callable[[], "SparkSession"]
# A column, and the fields below it.
Path = tuple[str, ...]
# How many of a column's texts are not missing, and how many of those are truths, numbers, and have a leading zero.
Tally = NDArray[np.int64]


class Step(NamedTuple):
    target: str
    role: str  # names it in messages
    source: str  # a column or an expression


class Operand(NamedTuple):
    """A place in an expression that names a column."""

    span: slice
    path: Path
    kind: str  # how the column is converted. With "text" it is not, and with "unclear" its tally has yet to decide.
    rejection: Rejection | None  # of a row whose value cannot be converted


@dataclass(frozen=True)
class Expressions:
    logs: Logs
    steps: Sequence[Step]
    results: Collection[str]  # the targets that are needed afterwards
    where: str  # describes the logs in errors
    columns: pa.Schema  # that the steps name, each in its one type for the whole run
    holds: Mapping[Path, str]  # what most of a text column's values are

    @classmethod
    def of(cls, logs: Logs, outputs: Sequence[Step], used: Collection[str], where: str) -> "Expressions":
        """The steps are `logs.derive`, `logs.where` and the outputs. Of the derived columns, the `used` are kept."""
        steps = [Step(name, f"the derived column {name}", source) for name, source in logs.derive.items()]
        steps += [Step(KEPT, "logs.where", logs.where)] if logs.where else []
        results = [*(name for name in logs.derive if name in used), *(step.target for step in outputs)]
        return cls(logs, [*steps, *outputs], results, where, pa.schema([]), {})

    @property
    def names(self) -> list[str]:
        return mentioned(step.source for step in self.steps)

    def on(self, schema: pa.Schema, count: Callable[[Path], Tally] | None = None) -> "Expressions":
        """Take the columns' types from a schema. `count` tallies a text column whose use leaves its type open."""
        names = set(self.names)
        typed = replace(self, columns=pa.schema((f.name, plain(f.type)) for f in schema if f.name in names))
        operands = (operand for step in self.steps for operand in typed.operands(step, typed.columns))
        unclear = {one.path for one in operands if one.kind == "unclear" and one.path[0] not in self.logs.derive}
        return replace(typed, holds={path: held_by(count(path)) for path in unclear} if count else {})

    def on_rows(self, rows: pa.Table) -> "Expressions":
        schema = pa.schema((field.name, settled([plain(field.type)])) for field in rows.schema)
        columns = self.on(schema).inputs(rows)
        return self.on(schema, lambda path: tally([field_of(columns[path[0]], path)], self.logs.decimal))

    @cached_property
    def are_plain(self) -> bool:
        with suppress(NotPlainError, pa.ArrowException, RecursionError):
            return self.added(self.columns.empty_table()) is not None
        return False

    @property
    def see_other_rows(self) -> bool:
        return any(sees_other_rows(step.source) for step in self.steps)

    def evaluated(self, tables: Sequence[pa.Table], start_spark: StartSpark) -> list[pa.Table]:
        """Add the results to a few small tables, with Spark if they need it. A window sees one table at a time."""
        if self.are_plain:
            return list(map(self.added, tables))
        from freshrank_jobs.extract.spark_sql import evaluated_by_spark

        return evaluated_by_spark(start_spark(), self, tables)

    def inputs(self, rows: pa.Table) -> dict[str, pa.Array]:
        return in_types(rows, self.columns, self.logs.timezone)

    def added(self, rows: pa.Table) -> pa.Table:
        """Add the results of plain expressions, and the reasons to set rows aside."""
        columns, conversions = self.inputs(rows), dict[tuple[Path, str], pa.Array]()
        unread = faults = faults_of(rows)
        for step in self.steps:
            if step.target == TIMESTAMP:
                raise NotPlainError
            value, problems = columns.get(step.source), []
            if value is None:
                if not (tree := parse(step.source)) or "\\" in step.source:  # sqlglot reads some escapes otherwise.
                    raise NotPlainError
                places = {}
                for span, path, kind, rejection in self.operands(step, pa.table(columns).schema):
                    logged = field_of(columns[path[0]], path)
                    if (path, kind) not in conversions or path[0] in self.logs.derive:
                        conversions[path, kind] = converted(kind, self.logs.decimal, logged)
                    places[span.start] = typed = conversions[path, kind]
                    if rejection and typed.null_count > logged.null_count:
                        problems.append((mask(pc.and_(typed.is_null(), _is_given(logged))), rejection))
                value = evaluate(tree, places)
            value = pa.repeat(value, len(rows)) if isinstance(value, pa.Scalar) else value
            faults = faults_of(pa.table({FAULT: faults}), problems)
            if step.target == KEPT:
                kept = _as_condition(value) if step.source in columns else truth(value)
                # A row that is dropped is not held against the logs for what is wrong with its derived columns.
                faults = pc.if_else(pc.fill_null(kept, True), faults, unread)
                faults = pc.if_else(pc.fill_null(kept, False), faults, pc.fill_null(faults, FILTERED))
            columns[step.target] = value
        return with_columns(rows, {name: columns[name] for name in self.results} | {FAULT: faults})

    def operands(self, step: Step, schema: pa.Schema, is_timed: bool = True) -> Iterator[Operand]:
        """Yield an expression's columns from right to left. Unless `is_timed`, the time column is like any other."""
        places = uses(step.source) if step.source not in schema.names else []
        for use in reversed(places):
            path = (use.name,) if use.name in schema.names else use.path
            if (stored := _type_at(schema, path)) is None:
                continue
            is_time = is_timed and use.name == self.logs.time != step.target
            kind = _conversion(use.kind, stored, is_time, self.holds.get(path, "unclear"))
            # An expression that also looks at the column as text has its own way with what is not a number.
            is_lenient = any(other.name == use.name and other.kind in ("text", "id") for other in places)
            can_fail = kind in ("number", "cast", "truth") and not is_lenient
            rejection = Rejection(Reason.NOT_A_NUMBER, use.name) if can_fail else None
            yield Operand(slice(use.start, use.stop), path, kind, rejection)


def _conversion(use: str, stored: pa.DataType, is_time: bool, holds: str) -> str:
    if is_time and not pa.types.is_temporal(stored) and use in ("time", "unclear", "any"):
        return "time"
    if stored == pa.list_(pa.string()) and use in ("number", "unclear"):
        return {"number": "numbers", "unclear": "unclear"}.get(holds if use == "unclear" else use, "text")
    if stored != pa.string() or use in ("text", "time", "any"):
        return "text"
    if is_time and use in ("number", "cast"):
        return {"number": use, "unclear": "unclear"}.get(holds, "time")
    return holds if use == "unclear" else use


def converted(kind: str, decimal: str | None, texts: pa.Array) -> pa.Array:
    """Convert a text column for one kind of use. What does not fit becomes null."""
    if kind in ("text", "id", "truth"):
        return texts if kind == "text" else id_text(texts) if kind == "id" else as_truths(texts)
    if kind not in CONVERTED:
        raise NotPlainError
    distinct = pc.dictionary_encode(texts)
    digits = plain_numbers(distinct.dictionary, decimal)
    is_short = mask(pc.match_substring_regex(digits, r"^-?\d{1,20}(\.\d{1,18})?$"))
    numbers = pc.if_else(is_short, digits, None).cast(CONVERTED["number"])
    if (others := ~is_short & mask(pc.not_equal(digits, ""))).any():
        rounded = pa.array(map(_rounded, digits.filter(others).to_pylist()), numbers.type)
        numbers = pc.replace_with_mask(numbers, others, rounded)
    if kind == "cast":  # A decimal that is cast to too small a type would wrap around, where text becomes null.
        is_kept = pc.invert(pc.match_substring_regex(digits, "e|^$"))
        numbers = pc.if_else(is_kept, digits, numbers.cast(pa.string()))
    return numbers.take(distinct.indices)


def id_text(values: pa.Array) -> pa.Array:
    return pc.coalesce(as_ids(values)[0].cast(pa.string()), as_text(values))


def tally(columns: Iterable[pa.Array], decimal: str | None) -> Tally:
    counts = np.zeros(4, np.int64)
    for values in columns:
        texts = values.flatten() if pa.types.is_list(values.type) else values
        texts = texts.filter(_is_given(texts))
        truths = pc.is_in(pc.utf8_lower(texts), pa.array(["true", "false"]))
        signs = truths, converted("number", decimal, texts).is_valid(), pc.match_substring_regex(texts, r"^0\d")
        counts += [len(texts), *(sign.true_count for sign in signs)]
    return counts


def held_by(counts: Tally) -> str:
    """Say what most of a text column's values are. As text, "10" would be less than "9"."""
    total, truths, numbers, padded = counts
    return "truth" if truths > total / 2 else "number" if numbers > total / 2 and not padded else "text"


def in_types(rows: pa.Table, schema: pa.Schema, zone: str) -> dict[str, pa.Array]:
    """Return these columns in these types. One that the rows lack is missing in each of them."""
    present, absent = set(rows.column_names), pa.nulls(len(rows))
    return {f.name: conformed(whole(rows[f.name]) if f.name in present else absent, f.type, zone) for f in schema}


def field_of(column: pa.Array, path: Path) -> pa.Array:
    return pc.struct_field(column, list(path[1:])) if path[1:] else column


def _type_at(parent: pa.Schema | pa.DataType, path: Path) -> pa.DataType | None:
    if not path:
        return parent
    has_it = isinstance(parent, pa.Schema | pa.StructType) and path[0] in parent.names
    return _type_at(parent.field(path[0]).type, path[1:]) if has_it else None


def _as_condition(column: pa.Array) -> pa.Array:
    if column.type == pa.string():
        return as_truths(column)
    return column.cast(pa.bool_()) if pa.types.is_integer(column.type) else truth(column)


def _is_given(texts: pa.Array) -> pa.Array:
    return pc.and_not(texts.is_valid(), pc.is_in(pc.utf8_lower(pc.utf8_trim(texts, " ")), pa.array(MISSING_NUMBERS)))


def _rounded(text: str) -> Decimal | None:
    with suppress(InvalidOperation):
        return Decimal(text).quantize(Decimal("1e-18"), ROUND_HALF_UP, Context(38))
    return None
