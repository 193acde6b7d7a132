"""Lists of numbers of a fixed length, such as embeddings that another model has made."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from freshrank.features.base import DenseFeature, LoggedColumn, Problem, RawRows
from freshrank.features.numeric import as_floats
from freshrank.logs.rejections import Reason, Rejection
from freshrank.spec.features import Features

if TYPE_CHECKING:
    from pyspark.sql import Column


@dataclass(frozen=True)
class Vector(DenseFeature):
    TITLE = "vector"
    CHECKS = ("missing",)

    length: int

    @classmethod
    def declared_in(cls, section: Features) -> list[Self]:
        return [cls(name, length) for name, length in section.vectors.items()]

    @property
    def width(self) -> int:
        return self.length

    def from_logs(self, column: LoggedColumn) -> tuple["Column", list[Problem]]:
        """Read a list column, or text such as `[0.5, -1]` or `0.5 -1`. An empty vector is missing."""
        from pyspark.sql import functions as sql
        from pyspark.sql.types import ArrayType

        entries = column.value
        if not isinstance(column.type, ArrayType):
            entries = sql.regexp_extract_all(entries.cast("string"), sql.lit(r"[^\s,;|\[\]]+"), 0)
        value = sql.when(sql.array_size(entries) > 0, entries.cast("array<float>"))
        lost = sql.array_size(sql.array_compact(value)) < sql.array_size(sql.array_compact(entries))
        unusable = (sql.array_size(value) != self.length) | lost
        return value, [(unusable, Rejection(Reason.NOT_A_VECTOR, self.name, self.length))]

    def encode(self, rows: RawRows) -> NDArray[np.float32]:
        vectors = rows.values(self.name)
        dense = np.full((len(vectors), self.length), np.nan, np.float32)
        entries = as_floats(pc.list_flatten(vectors))
        dense[vectors.is_valid().to_numpy(zero_copy_only=False)] = entries.reshape(-1, self.length)
        return dense.T

    @property
    def request_type(self) -> tuple[Literal["float32"], tuple[int, ...]]:
        return "float32", (self.length,)

    def as_sent(self, values: Iterable[Any]) -> list[Any]:
        return [[math.nan if entry is None else entry for entry in value or [None] * self.length] for value in values]

    def summarise(self, values: pa.Array) -> tuple[int, str]:
        return len(values) - values.null_count, f"{self.length} numbers"


KIND = Vector
