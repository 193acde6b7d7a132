"""Lists of ids, which travel as text joined by a separator."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from freshrank.features.base import EncodedKeys, ListFeature, RawRows
from freshrank.features.categorical import describe_ids
from freshrank.features.keys import encode_values
from freshrank.logs.faults import Problem
from freshrank.logs.lists import split_ids
from freshrank.logs.logged_column import LoggedColumn
from freshrank.logs.rejections import Reason, Rejection
from freshrank.spec.features import Features
from freshrank.spec.limits import LIST_ITEMS


@dataclass(frozen=True)
class IdList(ListFeature):
    TITLE = "list"
    CHECKS = ("missing", "unseen")

    max_length: int | None

    @classmethod
    def declared_in(cls, section: Features) -> list[Self]:
        return [cls(name, options.separator, options.max_length) for name, options in section.multi.items()]

    def from_logs(self, column: LoggedColumn) -> tuple[pa.Array, list[Problem]]:
        texts, problems = column.as_joined_ids(self.separator)
        # The first test spares nearly every batch the split.
        if not self.max_length and (pc.max(pc.binary_length(texts)).as_py() or 0) > 2 * LIST_ITEMS:
            items = np.bincount(split_ids(texts, self.separator)[1], minlength=len(texts))
            problems.append((items > LIST_ITEMS, Rejection(Reason.LIST_TOO_LONG, self.name, LIST_ITEMS)))
        return texts, problems

    def encode(self, rows: RawRows) -> EncodedKeys:
        """Empty items are left out."""
        items, owners = split_ids(texts := rows.values(self.name), self.separator)
        if self.max_length:
            early = np.arange(len(owners)) - np.searchsorted(owners, owners) < self.max_length
            items, owners = items.filter(early), owners[early]
        missing = len(texts) - int(np.count_nonzero(np.diff(owners, prepend=-1)))
        return EncodedKeys(*encode_values(self.name, items), missing=missing, rows=owners)

    def summarise(self, values: pa.Array) -> tuple[int, str]:
        present = values.filter(pc.not_equal(values, ""))
        return len(present), describe_ids(pc.list_flatten(pc.split_pattern(present, self.separator)))


KIND = IdList
