"""Lists of numbers of a fixed length, such as embeddings that another model has made."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from freshrank.features.base import DenseFeature, RawRows, Setting
from freshrank.features.numeric import as_floats
from freshrank.logs.faults import Problem
from freshrank.logs.ids import in_any_item, relisted
from freshrank.logs.logged_column import LoggedColumn
from freshrank.logs.rejections import Reason, Rejection
from freshrank.spec.features import Features


@dataclass(frozen=True)
class Vector(DenseFeature):
    TITLE = "vector"
    CHECKS = ("missing",)

    length: int

    @classmethod
    def declared_in(cls, section: Features, setting: Setting) -> list[Self]:
        return [cls(name, length) for name, length in section.vectors.items()]

    @property
    def width(self) -> int:
        return self.length

    def from_logs(self, column: LoggedColumn) -> tuple[pa.Array, list[Problem]]:
        """Read a list column, or text such as `[0.5, -1]` or `0.5 -1`. An empty vector is missing."""
        lists = column.values
        if not pa.types.is_list(lists.type) or lists.type.value_type == pa.string():
            lists = relisted(lists, pc.fill_null(lists.flatten(), "nan")) if pa.types.is_list(lists.type) else lists
            text = pc.binary_join(lists, " ") if pa.types.is_list(lists.type) else column.as_text()
            text = pc.utf8_trim_whitespace(pc.replace_substring_regex(text, r"[\s,;|\[\]]+", " "))
            lists = pc.split_pattern(pc.if_else(pc.equal(text, ""), None, text), " ")
        entries, unreadable = replace(column, values=lists.flatten()).as_numbers()
        lengths = pc.fill_null(pc.list_value_length(lists), 0).to_numpy()
        vectors = pc.if_else(lengths == self.length, relisted(lists, entries), None)
        unusable = (lengths > 0) & (lengths != self.length) | in_any_item(lists, unreadable[-1][0])
        return vectors, [(unusable, Rejection(Reason.NOT_A_VECTOR, self.name, self.length))]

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
