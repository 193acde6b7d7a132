"""Lists of ids, which travel as text joined by a separator."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from freshrank.features.base import EncodedKeys, ListFeature, LoggedColumn, Problem, RawRows
from freshrank.features.categorical import describe_ids
from freshrank.features.keys import encode_values
from freshrank.logs.rejections import Reason, Rejection
from freshrank.spec.features import Features
from freshrank.spec.limits import LIST_ITEMS

if TYPE_CHECKING:
    from pyspark.sql import Column
    from pyspark.sql.types import DataType


@dataclass(frozen=True)
class IdList(ListFeature):
    TITLE = "list"
    CHECKS = ("missing", "unseen")

    max_length: int | None

    @classmethod
    def declared_in(cls, section: Features) -> list[Self]:
        return [cls(name, options.separator, options.max_length) for name, options in section.multi.items()]

    def from_logs(self, column: LoggedColumn) -> tuple["Column", list[Problem]]:
        from pyspark.sql import functions as sql
        from pyspark.sql.types import ArrayType

        if isinstance(column.type, ArrayType):
            logged = text = sql.array_join(column.value.cast("array<string>"), self.separator)
        else:
            logged, text = column.value.cast("string"), super().from_logs(column)[0]
        if self.max_length:
            return text, []
        items = sql.array_remove(sql.split(logged, sql.lit(f"\\Q{self.separator}\\E")), "")
        # The first test spares nearly every row the split.
        too_long = (sql.octet_length(logged) > 2 * LIST_ITEMS) & (sql.array_size(items) > LIST_ITEMS)
        return text, [(too_long, Rejection(Reason.LIST_TOO_LONG, self.name, LIST_ITEMS))]

    def direct_type(self, logged: "DataType") -> pa.DataType | None:
        from pyspark.sql.types import StringType

        return pa.string() if isinstance(logged, StringType) else None

    def encode(self, rows: RawRows) -> EncodedKeys:
        """Empty items are left out."""
        texts = rows.values(self.name)
        lists = pc.split_pattern(pc.fill_null(texts.cast(pa.string()), ""), self.separator)
        items = pc.list_flatten(lists)
        present = pc.not_equal(items, "")
        items, owners = items.filter(present), pc.list_parent_indices(lists).filter(present).to_numpy()
        if self.max_length:
            early = np.arange(len(owners)) - np.searchsorted(owners, owners) < self.max_length
            items, owners = items.filter(early), owners[early]
        missing = len(texts) - int(np.count_nonzero(np.diff(owners, prepend=-1)))
        return EncodedKeys(*encode_values(self.name, items), missing=missing, rows=owners)

    def summarise(self, values: pa.Array) -> tuple[int, str]:
        present = values.filter(pc.not_equal(values, ""))
        return len(present), describe_ids(pc.list_flatten(pc.split_pattern(present, self.separator)))


KIND = IdList
