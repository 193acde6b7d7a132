"""The keys by which counters and sequences remember earlier rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from freshrank.features.base import Feature, Setting
from freshrank.features.categorical import summarise_ids
from freshrank.features.keys import Keys, cross_keys, encode_values, value_keys
from freshrank.spec.features import Features

# Stands for the key of a row that lacks an id. Nothing is remembered under it.
NOBODY = 0


@dataclass(frozen=True)
class KeyColumn(Feature):
    """A column of ids that a counter or a sequence goes by. Callers send it, but it gets no embeddings."""

    TITLE = "key"
    CHECKS = ()

    @classmethod
    def declared_in(cls, section: Features, setting: Setting) -> list[Self]:
        return [cls(name) for name in section.keys_only]

    def summarise(self, values: pa.Array) -> tuple[int, str]:
        return summarise_ids(values)


def id_keys(column: str, values: pa.Array) -> Keys:
    """Return the key of each value, or NOBODY where it is missing."""
    keys, at = encode_values(column, values)
    return np.where(keys == value_keys(column, pa.array([""])), NOBODY, keys)[at]


def keys_by(columns: Sequence[str], values: Mapping[str, pa.Array]) -> Keys:
    return combined_keys(columns, [id_keys(column, values[column]) for column in columns])


def combined_keys(columns: Sequence[str], parts: Sequence[Keys]) -> Keys:
    """Return one key for each row's ids in these columns, or NOBODY where any is missing."""
    return np.where(np.equal(parts, NOBODY).any(0), NOBODY, cross_keys(columns, parts))
