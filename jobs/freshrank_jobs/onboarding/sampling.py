"""Samples logs that have no spec yet, with the same code that a run will read them with."""

import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as sql
from pyspark.sql.types import ArrayType, AtomicType, BinaryType, NumericType, StringType

from freshrank.errors import InputError
from freshrank.logs.formats import format_of
from freshrank.logs.sources import Listing, days_on_disk, list_day, list_files
from freshrank.logs.text import TextFile
from freshrank.spec.logs import Logs
from freshrank.spec.names import folded, mentioned
from freshrank.storage.location import Location
from freshrank_jobs.extract import reading
from freshrank_jobs.extract.columns import day_of, label_number, micros
from freshrank_jobs.extract.expressions import evaluated
from freshrank_jobs.extract.frames import MALFORMED, as_text, column, own_columns, require, translate_errors
from freshrank_jobs.extract.text_files import layout_of
from freshrank_jobs.onboarding.times import could_be_epochs, looks_like_time, time_format

SAMPLE_ROWS, SAMPLE_VALUES = 100_000, 3_000_000
# At most this much of the newest logs is counted, to estimate the rows in a day.
COUNTED_BYTES = 200 << 20


@dataclass(frozen=True)
class Sample:
    logs: Logs
    file: str  # one of those sampled, for messages
    columns: dict[str, pa.Array | None]  # text or lists of text; None for what is neither
    labels: NDArray[np.bool_]
    last_day: str | None
    days: int
    rows_a_day: float


def with_layout(logs: Logs, label: str) -> Logs:
    """Fill in the format, and for CSV the separator and, if there is no header, names for the columns."""
    file = _newest(logs).files[0]
    kind = format_of(file)
    if kind != "csv":
        return logs.model_copy(update={"format": kind})
    text, named = TextFile.of(file), mentioned([label, logs.time or ""])
    layout = layout_of(text, logs, named)
    columns = logs.columns
    if not columns and not set(map(folded, layout.names)) & set(map(folded, named)) - {""}:
        by_number = any(re.fullmatch(r"c\d+", word) for word in named)
        if by_number or any(re.fullmatch(r"[-\d.]+", name) for name in layout.names):
            columns = [f"c{at}" for at in range(len(layout.names))]
    return logs.model_copy(update={"format": kind, "delimiter": layout.separator, "columns": columns})


def take_sample(spark: SparkSession, logs: Logs, label: str) -> Sample:
    listing = _newest(logs)
    reading.configure(spark, logs)
    frame = reading.read(spark, logs, listing, mentioned([label, logs.time or ""]), every=True)
    require(frame, [logs.time] if logs.time else [], listing.path)
    some = frame.limit(min(SAMPLE_ROWS, SAMPLE_VALUES // len(frame.columns))).cache()
    with translate_errors("Cannot read the logs", "Repair or replace that file."):
        table, columns = _as_text(evaluated(some, {"__label": ("The label", label)}, logs, listing.path), label)
        file, total = str(listing.files[0]), table.num_rows
        table = table.filter(table["__usable"])
        labels = table["__label"].to_numpy() == 1
        _require_labels(labels, total, label, file)
        found = {name: table[own].combine_chunks() if own else None for name, own in columns.items()}
        logs = _with_time(logs, frame, found, file)
        return Sample(logs, file, found, labels, *_volume(frame, logs, listing))


def _newest(logs: Logs) -> Listing:
    """List the files of the newest days, or the last files by name, up to COUNTED_BYTES."""
    days = days_on_disk(logs)[-3 * (24 if logs.hourly else 1) :]
    whole = list_files(*(list_day(logs, day).path for day in days)) if logs.in_day_files else list_files(logs.path)
    if not whole.files:
        raise InputError(f"No data file is at {logs.path}. Give a file, a folder or a glob of logs.")
    sizes: dict[Location, int] = {}
    for file in reversed(whole.files):
        if sum(sizes.values()) < COUNTED_BYTES and len(sizes) < 100:
            sizes[file] = whole.sizes[file]
    return Listing(logs.path, sizes, whole.modified, whole.fingerprint)


def _as_text(frame: DataFrame, label: str) -> tuple[pa.Table, dict[str, str | None]]:
    values, names = list[Column](), dict[str, str | None]()
    for field in (frame.schema[name] for name in own_columns(frame) if name != "__label"):
        kind = field.dataType.elementType if isinstance(field.dataType, ArrayType) else field.dataType
        names[field.name] = own = f"c{len(values)}" if isinstance(kind, AtomicType) and kind != BinaryType() else None
        if own:
            listed = sql.array_compact(column(field.name).cast("array<string>")) if kind != field.dataType else None
            values.append((as_text(frame, field.name) if listed is None else listed).alias(own))
    number = label_number(frame, "__label", f"The label ({label})")
    usable = number.isNotNull() & sql.col(MALFORMED).isNull()
    return frame.select(*values, number.alias("__label"), usable.alias("__usable")).toArrow(), names


def _require_labels(labels: NDArray[np.bool_], total: int, label: str, file: str) -> None:
    if 2 * len(labels) <= total:
        raise InputError(
            f"The label ({label}) is true or false in only {len(labels):,} of the first {total:,} rows of {file}. "
            "Make --label a condition, such as 'rating >= 4', or check --delimiter."
        )
    if labels.all() or not labels.any():
        raise InputError(
            f"The label ({label}) is {'true' if labels.any() else 'false'} in all of the first {len(labels):,} rows "
            f"of {file}. A model needs rows of both kinds: correct --label, or give logs with every impression."
        )


def _with_time(logs: Logs, frame: DataFrame, columns: dict[str, pa.Array | None], file: str) -> Logs:
    texts = {
        n: v.drop_null().unique().to_pylist() for n, v in columns.items() if v is not None and v.type == pa.string()
    }
    varied = {name: own for name, own in texts.items() if len(own) > 1}
    times = [logs.time] if logs.time else [name for name, own in varied.items() if looks_like_time(name, own)]
    times = times or [name for name, own in varied.items() if re.fullmatch(r"c\d+", name) and could_be_epochs(own)]
    if len(times) > 1:
        raise InputError(f"In {file}, {' and '.join(map(repr, times))} all hold times. Name each row's own in --time.")
    if not times:
        return logs
    written = isinstance(frame.schema[times[0]].dataType, StringType | NumericType)
    pattern = logs.time_format or (time_format(texts[times[0]], times[0], file) if written else None)
    return logs.model_copy(update={"time": times[0], "time_format": pattern})


def _volume(frame: DataFrame, logs: Logs, counted: Listing) -> tuple[str | None, int, float]:
    """Return the last whole day, the number of days, and the usual number of rows in one."""
    if logs.by_day:
        days = days_on_disk(logs)
        size = max(list_day(logs, day).size for day in days[-3:]) if days else list_files(logs.path).size
        return days[-1] if days else None, len(days) or 1, frame.count() * size / counted.size
    counts = frame.groupBy(day_of(micros(frame, logs))).count().collect()
    rows = {day: count for day, count in counts if day}
    if 3 * sum(rows.values()) <= 2 * sum(count for _, count in counts):
        raise InputError(f"The column {logs.time!r} of {counted.files[0]} is not read as times. Correct --time-format.")
    usual = float(np.median(list(rows.values())))
    return max(day for day, count in rows.items() if 2 * count >= usual), len(rows), usual
