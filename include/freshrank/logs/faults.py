"""Marks the rows of an Arrow table that are set aside."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from freshrank.logs.files import FAULT
from freshrank.logs.rejections import Rejection

Mask = NDArray[np.bool_]
# The rows that are unusable, and why.
Problem = tuple[Mask, Rejection]


def mask(truths: pa.Array) -> Mask:
    """Convert truth values to NumPy, with null as false."""
    return np.asarray(pc.fill_null(truths, False).to_numpy(zero_copy_only=False))


def whole(values: pa.ChunkedArray) -> pa.Array:
    """Return a column as one array. Arrow's own method copies one that already is."""
    return values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()


def faults_of(rows: pa.Table, problems: Iterable[Problem] = ()) -> pa.Array:
    """Return each row's first reason to be set aside, or null. Reasons that the rows already have come first."""
    faults = rows[FAULT].combine_chunks() if FAULT in rows.column_names else pa.nulls(len(rows), pa.string())
    for unusable, rejection in problems:
        if unusable.any():
            faults = pc.coalesce(faults, pc.if_else(unusable, rejection.code, pa.scalar(None, pa.string())))
    return faults


def with_columns(rows: pa.Table, columns: dict[str, pa.Array]) -> pa.Table:
    return pa.table(dict(zip(rows.column_names, rows.columns, strict=True)) | columns)
