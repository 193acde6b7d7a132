"""Samples logs that have no spec yet, with the code that a run reads them with, and infers the section `logs`."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from freshrank.errors import InputError
from freshrank.logs.arrays import FAULT, POSITION, Mask, faults_of, mask
from freshrank.logs.csv_files import CsvFile
from freshrank.logs.formats import format_of, parts_of
from freshrank.logs.json_files import JsonFile
from freshrank.logs.listing import Listing
from freshrank.logs.parts import Part, Wanted, naming
from freshrank.logs.source import Source
from freshrank.logs.text_files import Text
from freshrank.logs.values import as_joined_ids, as_signs, as_text, conformed, require_columns, settled
from freshrank.spec.common import folded, mentioned
from freshrank.spec.logs import Expand, Logs
from freshrank.spec.sql import required_columns
from freshrank.storage.location import Location
from freshrank_jobs.extract.batches import label_signs
from freshrank_jobs.extract.expressions import Expressions, Step
from freshrank_jobs.extract.reader import BOOKKEEPING, expanded
from freshrank_jobs.onboarding.roles import LIST_SEPARATORS, REACTION, words_of
from freshrank_jobs.onboarding.times import could_be_epochs, days_of, looks_like_time, time_format

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

SAMPLE_ROWS, SAMPLE_VALUES = 100_000, 3_000_000
# At most this much of the newest logs is counted, to estimate the rows in a day.
COUNTED_BYTES = 200 << 20
# This many rows are searched for values that recur, and the rows of this many such values are compared.
SEARCHED_ROWS, COMPARED_IDS = 5_000_000, 2000
_EVENT = r"(event|impression|imp|log|record|message|msg|insert|exposure|interaction)?(id|uuid|guid)"
REQUEST_WORDS = "request|req|pageview|slate|search|srch|auction|display|ranking|recommendation"
_REQUEST = f"({REQUEST_WORDS})(id|uuid|guid)|request"
# Reads these columns of the logs.
Read = Callable[[list[str]], Iterator[pa.Table]]
TRIED_REQUESTS, KEPT_REQUESTS = 1000, 20_000


@dataclass(frozen=True)
class Sample:
    logs: Logs
    label: str
    file: str  # one of those sampled, for messages
    columns: dict[str, pa.Array | None]  # text or lists of text; None for what is neither
    quoted: set[str]  # the columns that are stored as text, in files that store others as numbers
    labels: NDArray[np.bool_]
    clicked_requests: NDArray[np.bool_] | None  # with `expand`, whether each row's request has any click
    in_path: set[str]  # the columns that come from folders or partitions
    last_day: str | None
    days: int
    rows_a_day: float


def take_sample(logs: Logs, label: str, start_spark: Callable[[], "SparkSession"]) -> Sample:
    """Infer the rest of `logs`. Spark is started only for a label or a time format that nothing else can evaluate."""
    listing = _newest(logs)
    logs, file = _with_layout(logs, listing, label), str(listing.files[0])
    wanted = Wanted(mentioned([label, logs.time or ""]), every=True, rows=SAMPLE_ROWS)
    parts, rows, is_whole = _first_rows(logs, listing, wanted)
    require_columns(rows.column_names, [logs.time] if logs.time else [], listing.path)
    logged, clicked, items = rows, None, 1.0
    if expand := expansion(rows, label):
        logs, label = logs.model_copy(update={"expand": expand}), "clicked"
        rows, clicked, items = one_item_each(rows, expand)
    require_columns(rows.column_names, [] if label in rows.column_names else required_columns(label), listing.path)
    expressions = Expressions.of(logs, [Step("__label", "the label", label)], (), listing.path).on_rows(rows)
    (labelled,) = expressions.evaluated([rows], start_spark)
    signs = label_signs(labelled["__label"].combine_chunks(), f"The label ({label})")
    usable = ~np.isnan(signs) & mask(faults_of(rows).is_null())
    _require_labels(labels := signs[usable] == 1, len(rows), label, file)
    rows, clicked = rows.filter(usable), None if clicked is None else clicked[usable]
    columns = {name: _as_text(rows[name].combine_chunks()) for name in rows.column_names if name not in BOOKKEEPING}
    in_path = {name for part in parts for name, source in part.sources.items() if source.stored is None}
    logs = _with_time(logs, rows.schema, columns, in_path, file)
    read = partial(_all_rows, logs, listing)
    stored = logged.select([name for name in logged.column_names if name not in (*BOOKKEEPING, *in_path)])
    may_restart = len(listing.files) == 1 and not listing.table and file != logs.path
    logs = logs.model_copy(update={"id": event_id(stored, read, bool(expand), may_restart)})
    tables = [logged] if is_whole else read([logs.time] if logs.time and not logs.by_day else [])
    last_day, days, rows_a_day = _volume(logs, listing, iter(tables), start_spark)
    return Sample(
        logs, label, file, columns, _quoted(parts[0]), labels, clicked, in_path, last_day, days, rows_a_day * items
    )


def _newest(logs: Logs) -> Listing:
    """List the files of the newest days, or the last files by name, up to COUNTED_BYTES."""
    source = Source(logs)
    whole = source.listing(*source.periods()[-3 * (24 if logs.hourly else 1) :])
    if not whole.files:
        raise InputError(f"No data file is at {logs.path}. Give a file, a folder or a glob of logs.")
    sizes: dict[Location, int] = {}
    for file in reversed(whole.files):
        if sum(sizes.values()) < COUNTED_BYTES and len(sizes) < 100:
            sizes[file] = whole.entries[file].size
    return whole.only(sizes)


def _with_layout(logs: Logs, listing: Listing, label: str) -> Logs:
    """Fill in the format, and for text the encoding, the separator and, if there is no header, names for columns."""
    file, named = listing.files[0], mentioned([label, logs.time or ""])
    logs = logs.model_copy(update={"format": listing.table.format if listing.table else format_of(file)})
    with naming(file, logs.format or ""):
        if logs.format not in ("csv", "jsonl"):
            return logs
        if (text := Text.of(file, logs.encoding)).is_doubtful:
            logs = logs.model_copy(update={"encoding": text.encoding})
        if logs.format != "csv":
            return logs
        opened, columns = CsvFile.of(text, logs, named), logs.columns
    names = opened.schema.names
    if not columns and not set(map(folded, names)) & set(map(folded, named)) - {""}:
        by_number = any(re.fullmatch(r"c\d+", word) for word in named)
        if by_number or any(re.fullmatch(r"[-\d.]+", name) for name in names):
            columns = [f"c{at}" for at in range(len(names))]
    return logs.model_copy(update={"delimiter": opened.dialect.delimiter, "columns": columns})


def _first_rows(logs: Logs, listing: Listing, wanted: Wanted) -> tuple[list[Part], pa.Table, bool]:
    """Return the parts that were read, their first rows, and whether those are all that the listing has."""
    parts, tables, count, most = list[Part](), list[pa.Table](), 0, SAMPLE_ROWS
    for part in (part for file in listing.files for part in parts_of(logs, listing, file, wanted)):
        parts.append(part)
        most = min(most, SAMPLE_VALUES // len(part.sources))
        for table in part.read(part.sources):
            tables.append(table)
            if (count := count + len(table)) > most:
                break
        if count > most:
            break
    if not tables:
        raise InputError(f"There are no rows in {logs.path}. Give logs that have some.")
    columns = {}
    for name in dict.fromkeys(name for table in tables for name in table.column_names):
        pieces = [t[name].combine_chunks() if name in t.column_names else pa.nulls(len(t)) for t in tables]
        kind = settled(piece.type for piece in pieces)
        columns[name] = pa.concat_arrays([conformed(piece, kind) for piece in pieces])[:most]
    return parts, pa.table(columns), count <= most


def _all_rows(logs: Logs, listing: Listing, columns: list[str]) -> Iterator[pa.Table]:
    wanted = Wanted(columns, rows=SAMPLE_ROWS)
    for part in (part for file in listing.files for part in parts_of(logs, listing, file, wanted)):
        yield from part.read(columns)


def _as_text(values: pa.Array) -> pa.Array | None:
    listed = pa.types.is_list(values.type)
    if pa.types.is_nested(values.type.value_type if listed else values.type):
        return None
    return conformed(values, pa.list_(pa.string()) if listed else pa.string())


def _quoted(part: Part) -> set[str]:
    kinds = {name: source.type for name, source in part.sources.items() if source.stored}
    if isinstance(part.file, JsonFile):
        kinds |= dict.fromkeys(part.file.unquoted, pa.float64())
    has_numbers = any(pa.types.is_integer(kind) or pa.types.is_floating(kind) for kind in kinds.values())
    return {name for name, kind in kinds.items() if has_numbers and kind == pa.string()}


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


def _with_time(
    logs: Logs, schema: pa.Schema, columns: dict[str, pa.Array | None], in_path: set[str], file: str
) -> Logs:
    distinct = {n: v.drop_null().unique() for n, v in columns.items() if v is not None and v.type == pa.string()}
    texts = {name: v.take(np.arange(0, len(v), len(v) // 1000 + 1)).to_pylist() for name, v in distinct.items()}
    varied = {name: values for name, values in texts.items() if len(values) > 1}
    times = [name for name, values in varied.items() if looks_like_time(name, values)]
    # A partition's date stands in for the time only where the path does not give the day.
    times = [name for name in times if name not in in_path] or ([] if logs.in_day_files else times)
    times = times or [name for name, v in varied.items() if re.fullmatch(r"c\d+", name) and could_be_epochs(v)]
    # The time of a click is missing from most rows, or is named for it.
    sparse = {name for name, values in columns.items() if values is None or 2 * values.null_count > len(values)}
    times = [name for name in times if name not in sparse] or times
    times = [name for name in times if not any(map(REACTION.fullmatch, words_of(name)))] or times
    if len(times := [logs.time] if logs.time else times) > 1:
        raise InputError(f"In {file}, {' and '.join(map(repr, times))} all hold times. Name each row's own in --time.")
    if not times:
        return logs
    written = not pa.types.is_temporal(schema.field(times[0]).type)
    pattern = logs.time_format or (time_format(texts.get(times[0], []), times[0], file) if written else None)
    return logs.model_copy(update={"time": times[0], "time_format": pattern})


def _volume(
    logs: Logs, counted: Listing, tables: Iterator[pa.Table], start_spark: Callable[[], "SparkSession"]
) -> tuple[str | None, int, float]:
    """Return the last whole day, the number of days, and the usual number of rows in one."""
    if logs.by_day:
        days = (source := Source(logs)).periods()
        size = max(source.listing(day).size for day in days[-3:]) if days else source.listing().size
        return days[-1] if days else None, len(days) or 1, sum(map(len, tables)) * size / counted.size
    counts = Counter[str | None]()
    for table in tables:
        parsed = table.filter(table[FAULT].is_null()) if FAULT in table.column_names else table
        counts += days_of(parsed.select([logs.time]), logs, start_spark)
    rows = {day: count for day, count in counts.items() if day}
    if 3 * sum(rows.values()) <= 2 * counts.total():
        raise InputError(f"The column {logs.time!r} of {counted.files[0]} is not read as times. Correct --time-format.")
    usual = float(np.median(list(rows.values())))
    return max(day for day, count in rows.items() if 2 * count >= usual), len(rows), usual


def event_id(logged: pa.Table, read: Read, are_requests: bool, may_restart: bool) -> str | None:
    """Return a column that is named like an id, and whose value recurs only in exact copies of a row.

    A wrong one would make distinct events count as copies.
    If the logs `may_restart` their numbering in files that are not read, a counter from 0 or 1 proves nothing.
    """
    for pattern in [_REQUEST] * are_requests + [_EVENT]:
        for name in (name for name in logged.column_names if re.fullmatch(pattern, folded(name))):
            if pa.types.is_nested(kind := logged[name].type) or pa.types.is_floating(kind):
                continue
            ids = _ids(logged, name)
            is_counter = pc.any(pc.is_in(ids, pa.array(["0", "1"]))).as_py()
            is_varied = pc.count_distinct(ids).as_py() > len(ids) / 4
            if is_varied and not (is_counter and may_restart) and _names_one_row(name, logged.column_names, read):
                return str(name)
    return None


def _names_one_row(name: str, columns: list[str], read: Read) -> bool:
    counts = pc.value_counts(pa.chunked_array([_ids(rows, name) for rows in _first(read([name]))]).drop_null())
    recurring = counts.field("values").filter(pc.greater(counts.field("counts"), 1))
    if not len(recurring):
        return True
    compared, seen = recurring[:: len(recurring) // COMPARED_IDS + 1], dict[str, str]()
    for rows in _first(read(columns)):
        copies = rows.filter(pc.is_in(_ids(rows, name), compared)).select(columns)
        for key, row in zip(_ids(copies, name).to_pylist(), map(repr, copies.to_pylist()), strict=True):
            if seen.setdefault(key, row) != row:
                return False
    return True


def _ids(rows: pa.Table, name: str) -> pa.Array:
    return as_text(rows[name].combine_chunks())


def _first(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    left = SEARCHED_ROWS
    for rows in tables:
        yield rows
        if (left := left - len(rows)) <= 0:
            return


def expansion(rows: pa.Table, label: str) -> Expand | None:
    """Recognise logs of requests: if the label's column holds items, find the shortest lists that have them all."""
    if label not in rows.column_names or not _may_be_items(clicks := rows[label].combine_chunks()):
        return None
    if not pa.types.is_list(clicks.type) and (~np.isnan(as_signs(clicks))).mean() > 0.5:
        return None
    clicked = rows.filter(mask(pc.not_equal(as_joined_ids(clicks, label, "|")[0], ""))).slice(0, TRIED_REQUESTS)
    names = [n for n in rows.column_names if n not in (label, *BOOKKEEPING) and _may_be_items(rows[n])]
    fitting = list[tuple[int, int, Expand]]()
    for expand in (Expand(shown=name, clicked=label, separator=mark) for name in names for mark in LIST_SEPARATORS):
        items = expanded(clicked.select([expand.shown, label, POSITION]), expand, [])
        if len(items) - faults_of(items).null_count < 0.1 * len(clicked) and len(items) > 1.5 * len(clicked):
            fitting.append((len(items), len(fitting), expand))
    return min(fitting)[2] if fitting else None


def one_item_each(rows: pa.Table, expand: Expand) -> tuple[pa.Table, Mask, float]:
    """Return a row for a random item of each request, so that what is unique stays so.

    Also return which requests have a click, and the mean number of items in one.
    """
    rows = rows.slice(0, KEPT_REQUESTS)
    items = expanded(rows, expand, [name for name in rows.column_names if name not in (expand.shown, expand.clicked)])
    starts = np.flatnonzero(pc.fill_null(items["position"], 1).to_numpy() == 1)
    chosen = starts + np.random.default_rng(0).integers(np.diff(starts, append=len(items)))
    return items.take(chosen), np.logical_or.reduceat(mask(items["clicked"]), starts), len(items) / len(rows)


def _may_be_items(values: pa.Array) -> bool:
    kind = values.type.value_type if pa.types.is_list(values.type) else values.type
    return bool(kind == pa.string() or pa.types.is_integer(kind) or pa.types.is_floating(kind))
