"""Finds the column that names each event. A wrong one would make distinct events count as copies."""

import re
from collections.abc import Callable, Iterable, Iterator

import pyarrow as pa
import pyarrow.compute as pc

from freshrank.logs.ids import as_text
from freshrank.spec.names import folded

# This many rows are searched for values that recur, and the rows of this many such values are compared.
SEARCHED_ROWS, COMPARED_IDS = 5_000_000, 2000
_EVENT = r"(event|impression|imp|log|record|message|msg|insert|exposure|interaction)?(id|uuid|guid)"
REQUEST_WORDS = "request|req|pageview|slate|search|srch|auction|display|ranking|recommendation"
_REQUEST = f"({REQUEST_WORDS})(id|uuid|guid)|request"
# Reads these columns of the logs.
Read = Callable[[list[str]], Iterator[pa.Table]]


def event_id(logged: pa.Table, read: Read, are_requests: bool, may_restart: bool) -> str | None:
    """Return a column that is named like an id, and whose value recurs only in exact copies of a row.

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
