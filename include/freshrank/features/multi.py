"""Lists of ids, which travel as text joined by a separator."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from freshrank.features.base import EncodedKeys, ListFeature, Setting
from freshrank.features.categorical import describe_ids
from freshrank.features.keys import encode_values
from freshrank.logs.faults import Problem
from freshrank.logs.ids import split_ids
from freshrank.logs.logged_column import LoggedColumn
from freshrank.logs.rejections import Reason, Rejection
from freshrank.spec.features import End, Features
from freshrank.spec.limits import LIST_ITEMS


@dataclass(frozen=True)
class IdList(ListFeature):
    TITLE = "list"
    CHECKS = ("missing", "unseen")

    max_length: int | None
    keep: End

    @classmethod
    def declared_in(cls, section: Features, setting: Setting) -> list[Self]:
        return [
            cls(name, options.separator, options.max_length, options.keep) for name, options in section.multi.items()
        ]

    def from_logs(self, column: LoggedColumn) -> tuple[pa.Array, list[Problem]]:
        texts, problems = column.as_joined_ids(self.separator)
        # The first test spares nearly every batch the split.
        if not self.max_length and (pc.max(pc.binary_length(texts)).as_py() or 0) > 2 * LIST_ITEMS:
            items = np.bincount(split_ids(texts, self.separator)[1], minlength=len(texts))
            problems.append((items > LIST_ITEMS, Rejection(Reason.LIST_TOO_LONG, self.name, LIST_ITEMS)))
        return texts, problems

    def encode_texts(self, texts: pa.Array) -> EncodedKeys:
        return encode_lists(self.name, texts, self.separator, self.max_length, self.keep)

    def summarise(self, values: pa.Array) -> tuple[int, str]:
        return summarise_lists(values, self.separator)


def encode_lists(column: str, texts: pa.Array, separator: str, most: int | None, keep: End) -> EncodedKeys:
    """Empty items are left out."""
    items, owners = split_ids(texts, separator)
    if most:
        kept = places_from(keep, owners) < most
        items, owners = items.filter(kept), owners[kept]
    missing = len(texts) - int(np.count_nonzero(np.diff(owners, prepend=-1)))
    return EncodedKeys(*encode_values(column, items), missing=missing, rows=owners)


def summarise_lists(values: pa.Array, separator: str) -> tuple[int, str]:
    present = values.filter(pc.not_equal(values, ""))
    return len(present), describe_ids(pc.list_flatten(pc.split_pattern(present, separator)))


def places_from(end: End, owners: NDArray[np.int64]) -> NDArray[np.int64]:
    """Count the items between each one and that end of its list. `owners` are the items' rows, in order."""
    at = np.arange(len(owners))
    return at - np.searchsorted(owners, owners) if end == "first" else np.searchsorted(owners, owners, "right") - 1 - at


KIND = IdList
