"""Histories of items, which are computed from earlier rows or logged as a list."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from freshrank.features.base import DenseFeature, EncodedKeys, RawRows, Setting
from freshrank.features.keys import encode_values
from freshrank.features.multi import places_from, summarise_lists
from freshrank.logs.faults import Problem
from freshrank.logs.ids import split_ids
from freshrank.logs.logged_column import LoggedColumn
from freshrank.spec.features import End, Features


@dataclass(frozen=True)
class ItemSequence(DenseFeature):
    """Its items have the keys of the feature `of`, and records store them in `sequences`, newest first.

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

    def items(self, rows: RawRows) -> EncodedKeys:
        """Encode the items row after row, each row's newest first."""
        values = rows.values(self.name)
        if self.by:
            encoded = pc.dictionary_encode(values.flatten())
            owners = np.repeat(np.arange(len(values)), pc.list_value_length(values))
            return EncodedKeys(encoded.dictionary.to_numpy(), encoded.indices.to_numpy(), 0, owners)
        texts, owners = split_ids(values, self.separator)
        places = places_from(self.keep, owners)
        order = np.lexsort((places, owners))
        order = order[places[order] < self.length]
        return EncodedKeys(*encode_values(self.of, texts.take(order)), 0, owners[order])

    def encode(self, rows: RawRows) -> NDArray[np.float32]:
        items, own = rows.keys(self.name), rows.keys(self.of)
        assert items.rows is not None
        # For each row, the index of its own key among the items' keys, which spares gathering a key for every item.
        wanted = pc.fill_null(pc.index_in(own.keys, pa.array(items.keys)), -1).to_numpy()[own.indices]
        counted = items.rows, items.rows[items.indices == wanted[items.rows]]
        return np.array([np.bincount(each, minlength=len(wanted)) for each in counted], np.float32)

    def summarise(self, values: pa.Array) -> tuple[int, str]:
        return summarise_lists(values, self.separator)


KIND = ItemSequence
