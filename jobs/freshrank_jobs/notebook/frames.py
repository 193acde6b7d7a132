"""Converts data frames of pandas, Polars and Arrow to Arrow tables, and results back to the caller's kind of frame."""

import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import pyarrow as pa

from freshrank.errors import InputError
from freshrank_client.values import id_text


def as_table(rows: Any) -> pa.Table:
    if _is(rows, "pandas", "DataFrame"):
        # A named level of the index, such as the time, counts as a column.
        levels = [(name, rows.index.get_level_values(name)) for name in rows.index.names if name and name not in rows]
        columns = [*rows.items(), *levels]
        table = pa.table([_from_pandas(values) for _, values in columns], [str(name) for name, _ in columns])
    elif _is(rows, "polars", "DataFrame"):
        polars = sys.modules["polars"]
        table = rows.cast({polars.Int128: polars.String}).to_arrow()  # Arrow has no such integers.
    elif hasattr(rows, "__arrow_c_stream__") and not (_is(rows, "pandas", "Series") or _is(rows, "polars", "Series")):
        table = pa.table(rows).replace_schema_metadata()
    else:
        remedy = (
            "Call its collect() first" if _is(rows, "polars", "LazyFrame") else "Pass one of pandas, Polars or Arrow"
        )
        raise InputError(f"The rows must be a data frame, and are of the type {type(rows).__name__}. {remedy}.")
    if not table.num_columns:
        raise InputError("The data frame has no columns. Pass one with the columns of your logs.")
    if len(set(names := table.column_names)) < len(names):
        raise InputError(f"The data frame has two columns called {max(names, key=names.count)!r}. Drop one.")
    return table


def as_frame(row: Any) -> Any:
    """Make a pandas frame of one row that is a mapping or a series. Anything else is returned as it is."""
    if isinstance(row, Mapping) or _is(row, "pandas", "Series"):
        import pandas as pd

        return pd.DataFrame([dict(row)])
    return row


def like(rows: Any, result: pa.Table, positions: pa.Array | None = None) -> Any:
    """Return the result in the kind of frame that `rows` is. One of pandas gets the index at these positions."""
    if _is(rows, "pandas", "DataFrame"):
        frame = result.to_pandas()
        is_aligned = positions is not None and len(positions) == len(rows)
        return frame if positions is None else frame.set_axis(rows.index if is_aligned else rows.index[positions])
    return sys.modules["polars"].from_arrow(result) if _is(rows, "polars", "DataFrame") else result


def _is(value: object, library: str, kind: str) -> bool:
    """A library that has not been imported has made no value, so this imports none."""
    return library in sys.modules and isinstance(value, getattr(sys.modules[library], kind))


def _from_pandas(values: Any) -> pa.Array:
    """A column that Arrow has no type for, such as intervals or ids of mixed types, becomes text as in a CSV file."""
    with suppress(pa.ArrowException, TypeError, OverflowError):
        array = pa.array(values, from_pandas=True)
        kind = array.type.value_type if pa.types.is_dictionary(array.type) else array.type
        if kind != pa.struct([]) and not getattr(kind, "extension_name", "").startswith("pandas."):
            return array
    return pa.array([_text(value) for value in values], pa.string())


def _text(value: object) -> str | None:
    try:
        return id_text(value) or None
    except (TypeError, ValueError):
        return str(value)
