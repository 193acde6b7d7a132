"""Ids and categories."""

from collections import Counter
from dataclasses import dataclass
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc

from freshrank.features.base import EncodedKeys, KeyFeature, RawRows, Setting
from freshrank.features.keys import encode_values, value_keys
from freshrank.spec.features import Features


@dataclass(frozen=True)
class Categorical(KeyFeature):
    TITLE = "categorical"
    CHECKS = ("missing", "unseen")

    @classmethod
    def declared_in(cls, section: Features, setting: Setting) -> list[Self]:
        return [cls(name) for name in section.categorical]

    def encode(self, rows: RawRows) -> EncodedKeys:
        keys, indices = encode_values(self.name, rows.values(self.name))
        is_empty = keys == value_keys(self.name, pa.array([""]))
        return EncodedKeys(keys, indices, missing=int(is_empty[indices].sum()) if is_empty.any() else 0)

    def summarise(self, values: pa.Array) -> tuple[int, str]:
        return summarise_ids(values)


def summarise_ids(values: pa.Array) -> tuple[int, str]:
    present = (texts := values.cast(pa.string())).filter(pc.not_equal(texts, ""))
    return len(present), describe_ids(present)


def describe_ids(ids: pa.Array) -> str:
    counts = Counter(ids.to_pylist())
    return f"{len(counts):,} values, most often " + ", ".join(f"{value!r:.20}" for value, _ in counts.most_common(3))


KIND = Categorical
