"""Counts of how often a key has lately been shown, and how often each label followed."""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from freshrank.features.base import DenseFeature, RawRows, Setting
from freshrank.spec.features import Features


@dataclass(frozen=True)
class Counter(DenseFeature):
    """A row has the hours since its key was first seen, and for each window the impressions and each label's count.

    A key that was not shown within the longest window is unknown: its age is missing, and its counts are zero.
    The model works the smoothed rates out from the counts.
    """

    TITLE = "counter"
    CHECKS = ()

    by: tuple[str, ...]
    windows: tuple[str, ...]
    labels: tuple[str, ...]

    @classmethod
    def declared_in(cls, section: Features, setting: Setting) -> list[Self]:
        return [
            cls(name, tuple(own.by), tuple(own.windows), tuple(setting.labels))
            for name, own in section.counters.items()
        ]

    @property
    def is_logged(self) -> bool:
        return False

    @property
    def sources(self) -> tuple[str, ...]:
        return self.by

    @property
    def width(self) -> int:
        return 1 + len(self.windows) * (1 + len(self.labels))

    @property
    def request_type(self) -> tuple[Literal["float32"], tuple[int, ...]]:
        return "float32", (self.width,)

    def encode(self, rows: RawRows) -> NDArray[np.float32]:
        values = rows.values(self.name)
        values = values.dictionary_decode() if pa.types.is_dictionary(values.type) else values
        return np.asarray(values.flatten()).reshape(-1, self.width).T


KIND = Counter
