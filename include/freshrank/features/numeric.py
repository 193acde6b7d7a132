"""Quantities."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from freshrank.features.base import DenseFeature, RawRows, Setting
from freshrank.logs.faults import Problem
from freshrank.logs.logged_column import LoggedColumn
from freshrank.spec.features import Features


@dataclass(frozen=True)
class Numeric(DenseFeature):
    TITLE = "numeric"
    CHECKS = ("missing", "drift")

    @classmethod
    def declared_in(cls, section: Features, setting: Setting) -> list[Self]:
        return [cls(name) for name in section.numeric]

    @property
    def width(self) -> int:
        return 1

    def from_logs(self, column: LoggedColumn) -> tuple[pa.Array, list[Problem]]:
        return column.as_numbers()

    def encode(self, rows: RawRows) -> NDArray[np.float32]:
        return as_floats(rows.values(self.name))[None]

    @property
    def request_type(self) -> tuple[Literal["float32"], tuple[int, ...]]:
        return "float32", ()

    def as_sent(self, values: Iterable[Any]) -> list[Any]:
        return [math.nan if value is None else value for value in values]

    def summarise(self, values: pa.Array) -> tuple[int, str]:
        present = values.filter(pc.invert(pc.is_nan(values)))
        spread = pc.quantile(present, [0, 0.5, 1], interpolation="nearest").to_pylist()
        return len(present), "least {:.4g}, median {:.4g}, most {:.4g}".format(*spread) if len(present) else ""


def as_floats(values: pa.Array) -> NDArray[np.float32]:
    """Convert to float32, with NaN for null."""
    return np.asarray(values.cast(pa.float32(), safe=False).to_numpy(zero_copy_only=False))


KIND = Numeric
