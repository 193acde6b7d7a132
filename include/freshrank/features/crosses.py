"""Combinations of categorical features, which get table rows of their own."""

from dataclasses import dataclass
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc

from freshrank.features.base import EncodedKeys, KeyFeature, RawRows, Setting
from freshrank.features.keys import cross_keys
from freshrank.spec.features import Features


@dataclass(frozen=True)
class Cross(KeyFeature):
    TITLE = "cross"
    CHECKS = ()

    columns: tuple[str, ...]
    is_wide: bool  # then only its wide weights are used

    @classmethod
    def declared_in(cls, section: Features, setting: Setting) -> list[Self]:
        return [
            cls("\x1f".join(columns), tuple(columns), columns not in section.crosses) for columns in section.all_crosses
        ]

    @property
    def is_logged(self) -> bool:
        return False

    @property
    def sources(self) -> tuple[str, ...]:
        return self.columns

    def encode(self, rows: RawRows) -> EncodedKeys:
        parts = [part.keys[part.indices] for part in map(rows.keys, self.columns)]
        encoded = pc.dictionary_encode(pa.array(cross_keys(self.columns, parts)))
        return EncodedKeys(encoded.dictionary.to_numpy(), encoded.indices.to_numpy(), missing=0)


KIND = Cross
