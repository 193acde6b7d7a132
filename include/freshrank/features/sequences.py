"""Histories of items, which are computed from earlier rows or logged as a list."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from freshrank.features.base import UNFILLED, DenseFeature, ItemLists, RawRows, Setting
from freshrank.features.keys import encode_values
from freshrank.features.multi import places_from, summarise_lists
from freshrank.logs.faults import Problem
from freshrank.logs.ids import split_ids
from freshrank.logs.logged_column import LoggedColumn
from freshrank.spec.features import End, Features

# The items of so many rows fit in the processor's cache.
_CACHED_ROWS = 2048


@dataclass(frozen=True)
class ItemSequence(DenseFeature):
    """Its items have the keys of the feature `of`.

    Its two numbers are how many items there are, and how many of them equal the row's own value of that feature.
    """

    TITLE = "sequence"
    CHECKS = ()

    of: str
    by: tuple[str, ...]  # empty if the logs have the list
    when: str
    window: str
    length: int
    separator: str
    keep: End

    @classmethod
    def declared_in(cls, section: Features, setting: Setting) -> list[Self]:
        return [
            cls(
                name,
                by=tuple(own.by or ()),
                when=own.when or setting.labels[0],
                **own.model_dump(exclude={"by", "when"}),
            )
            for name, own in section.sequences.items()
        ]

    @property
    def is_logged(self) -> bool:
        return not self.by

    @property
    def sources(self) -> tuple[str, ...]:
        return self.of, *(self.by or [self.name])

    @property
    def width(self) -> int:
        return 2

    def from_logs(self, column: LoggedColumn) -> tuple[pa.Array, list[Problem]]:
        return column.as_joined_ids(self.separator)

    def lists(self, rows: RawRows) -> ItemLists:
        values = rows.values(self.name)
        if self.by and not pa.types.is_dictionary(values.type):
            values = pa.DictionaryArray.from_arrays(np.arange(len(values), dtype=np.int32), values)
        if self.by:
            lengths = pc.list_value_length(values.dictionary).to_numpy()
            encoded = pc.dictionary_encode(values.dictionary.flatten())
            keys, indices = encoded.dictionary.to_numpy(), encoded.indices.to_numpy()
        else:
            values = pc.dictionary_encode(values.cast(pa.string()).fill_null(""))
            texts, owners = split_ids(values.dictionary, self.separator)
            order = np.lexsort((places := places_from(self.keep, owners), owners))
            order = order[places[order] < self.length]
            lengths = np.bincount(owners[order], minlength=len(values.dictionary))
            keys, indices = encode_values(self.of, texts.take(order))
        items = np.full((len(lengths), self.length), UNFILLED, np.int32)
        items[np.arange(self.length) < lengths[:, None]] = indices
        return ItemLists(keys, items, values.indices.to_numpy(), lengths)

    def encode(self, rows: RawRows) -> NDArray[np.float32]:
        lists, own = rows.lists(self.name), rows.keys(self.of)
        # For each row, the index of its own key among the items' keys, which spares gathering a key for every item.
        wanted = pc.fill_null(pc.index_in(own.keys, pa.array(lists.keys)), len(lists.keys)).to_numpy()[own.indices]
        blocks = (slice(start, start + _CACHED_ROWS) for start in range(0, len(wanted) + 1, _CACHED_ROWS))
        equal = (lists.items.take(lists.of_rows[block], 0) == wanted[block, None] for block in blocks)
        matches = [np.bincount(np.flatnonzero(block) // self.length, minlength=len(block)) for block in equal]
        return np.array([lists.lengths[lists.of_rows], np.concatenate(matches)], np.float32)

    def summarise(self, values: pa.Array) -> tuple[int, str]:
        return summarise_lists(values, self.separator)


KIND = ItemSequence
