"""Converts logged rows to what records are made of: the model's inputs, the labels, and the reason to reject a row."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from freshrank.errors import InputError
from freshrank.logs.faults import Problem, faults_of, mask, whole, with_columns
from freshrank.logs.ids import ENCODED
from freshrank.logs.logged_column import LoggedColumn
from freshrank.logs.numbers import as_answers, as_signs
from freshrank.logs.rejections import Reason, Rejection
from freshrank.logs.times import NO_TIME, Micros
from freshrank.records.schema import GROUP, REQUEST, UNKNOWN_LABEL, WEIGHT, Schema, label_column, segment_column
from freshrank.records.served import served_columns
from freshrank.spec import Spec
from freshrank.spec.features import REQUEST_TIME
from freshrank.spec.limits import SEGMENT_CHARACTERS
from freshrank.spec.logs import Logs

MAX_WEIGHT = 1e9


@dataclass(frozen=True)
class Converted:
    values: pa.Table
    faults: pa.Array  # for each row, the code of the reason to set it aside, or null
    minus: dict[str, NDArray[np.bool_]]  # for each label, the rows in which it is written as -1


def computed(role: str) -> str:
    """Name the column in which Spark gives the value of a label's or the weight's expression."""
    return f"_{role}"


def model_inputs(
    rows: pa.Table, schema: Schema, names: Iterable[str], logs: Logs, where: str
) -> tuple[dict[str, pa.Array], list[Problem]]:
    """Return the model's input for each named column, and which rows' inputs are unusable."""
    inputs, problems = {}, list[Problem]()
    for name in names:
        inputs[schema.inputs[name]], own = schema.logged[name].from_logs(logged_column(rows, name, logs, where))
        problems += own
    return inputs, problems


def convert(rows: pa.Table, spec: Spec, schema: Schema, where: str, times: Micros) -> Converted:
    values, problems = model_inputs(rows, schema, spec.features.columns, spec.logs, where)
    if spec.features.time:
        values[schema.inputs[REQUEST_TIME]] = request_times(times)
    extras = {segment_column(number): name for number, name in enumerate(spec.segments)}
    units = {target: name for target, name in ((GROUP, spec.group), (REQUEST, spec.request)) if name}
    for target, name in (units | extras).items():
        values[target], own = logged_column(rows, name, spec.logs, where).as_ids()
        problems += own
        if target in extras and values[target].type != pa.int64():  # Segments are named in manifests and reports.
            too_long = mask(pc.greater(pc.utf8_length(values[target].cast(pa.string())), SEGMENT_CHARACTERS))
            problems.append((too_long, Rejection(Reason.TOO_LONG, name, SEGMENT_CHARACTERS)))
    problems.append((times == NO_TIME, Rejection(Reason.NOT_A_TIME, str(spec.logs.time))))
    minus = {}
    for name, source in spec.labels.items():
        logged = _either(rows, computed(label_column(name)), source)
        numbers, is_null = as_answers(_single_label(logged, f"The label {name} ({source})"))
        # A row with a count of 2 is rejected, and the data checks still have to know that it was no negative.
        labels = np.where(np.isnan(numbers), UNKNOWN_LABEL, numbers > 0).astype(np.int8)
        values[label_column(name)], minus[name] = pa.array(labels), numbers == -1
        problems.append((~(is_null | (numbers == 0) | (np.abs(numbers) == 1)), Rejection(Reason.BAD_LABEL, name)))
    if spec.weight:
        column = LoggedColumn(spec.weight, _either(rows, computed(WEIGHT), spec.weight), spec.logs, where)
        weights = (values.setdefault(WEIGHT, column.as_numbers()[0])).to_numpy(zero_copy_only=False)
        problems.append((~((weights >= 0) & (weights <= MAX_WEIGHT)), Rejection(Reason.BAD_WEIGHT)))
    if spec.logs.served_version:
        names = spec.logs.served_version, spec.logs.served_score or ""
        versions, scores = (logged_column(rows, name, spec.logs, where).singles() for name in names)
        values |= served_columns(versions, scores, times, spec.logs)
    ids = {*units, *extras, *(schema.inputs[name] for name in (*spec.features.categorical, *spec.features.keys_only))}
    values |= {name: values[name].dictionary_encode() for name in ids if values[name].type == pa.string()}
    return Converted(pa.table(values), faults_of(rows, problems), minus)


def request_times(times: Micros) -> pa.Array:
    return pa.array(times // 1_000_000, mask=times == NO_TIME)


def with_text_ids(values: pa.Table) -> pa.Table:
    """Write the ids that were left as integers or dictionaries in the form that a request carries."""
    ids = pa.int64(), ENCODED
    return values.cast(pa.schema(f.with_type(pa.string()) if f.type in ids else f for f in values.schema))


def concatenated(tables: Sequence[pa.Table]) -> pa.Table:
    """Concatenate the tables. Ids that are integers in some and text in others become text."""
    if len({table.schema for table in tables}) > 1:
        kinds = {
            field.name: field.type for table in tables for field in table.schema if field.type in (pa.string(), ENCODED)
        }
        tables = [
            with_columns(
                table,
                {
                    name: table[name].cast(pa.string()).cast(kinds[name])
                    for name in table.column_names
                    if name in kinds and table[name].type != kinds[name]
                },
            )
            for table in tables
        ]
    return pa.concat_tables(tables, promote_options="permissive")


def label_signs(values: pa.Array, role: str) -> NDArray[np.float64]:
    """Read a label's column as 1, 0 or -1. Any other value becomes NaN."""
    return as_signs(_single_label(values, role))


def _single_label(values: pa.Array, role: str) -> pa.Array:
    if pa.types.is_nested(values.type) or pa.types.is_temporal(values.type):
        expand = " For a list of clicked items, use logs.expand." * pa.types.is_list(values.type)
        raise InputError(f"{role} gives {values.type!s:.80}. Make it true or false.{expand}")
    return values


def _either(rows: pa.Table, first: str, second: str) -> pa.Array:
    return _values(rows, first if first in rows.column_names else second)


def logged_column(rows: pa.Table, name: str, logs: Logs, where: str) -> LoggedColumn:
    return LoggedColumn(name, _values(rows, name), logs, where)


def _values(rows: pa.Table, name: str) -> pa.Array:
    """A column that these rows lack is missing in each of them."""
    return whole(rows[name]) if rows.schema.get_field_index(name) >= 0 else pa.nulls(len(rows))
