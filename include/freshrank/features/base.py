"""What every kind of feature provides, and the ways in which a record can store one."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal, Protocol, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from freshrank.logs.arrays import Problem
from freshrank.logs.values import LoggedColumn
from freshrank.spec import DataCheck
from freshrank.spec.features import Features, shown_name

UNFILLED = -1


class Setting(Protocol):
    """What some kinds need to know of the rest of the spec."""

    @property
    def labels(self) -> list[str]: ...

    @property
    def timezone(self) -> str: ...


class RawRows(Protocol):
    """The rows of one shard, in Arrow."""

    def values(self, name: str) -> pa.Array:
        """Return a logged feature's input, or what a counter or a sequence remembers for each row."""

    def keys(self, column: str) -> "EncodedKeys":
        """Return the encoding of another feature, which comes earlier in the spec."""

    def lists(self, sequence: str) -> "ItemLists": ...


@dataclass(frozen=True)
class EncodedKeys:
    keys: NDArray[np.int64]  # the distinct keys
    indices: NDArray[np.int64]  # for each value, its index in `keys`
    missing: int  # how many rows have no value
    rows: NDArray[np.int64] | None = None  # for a list, the row that each value belongs to

    @cached_property
    def counts(self) -> NDArray[np.int64]:
        return np.bincount(self.indices, minlength=len(self.keys))


@dataclass(frozen=True)
class ItemLists:
    """The distinct values of a sequence. A user has the same one in many rows."""

    keys: NDArray[np.int64]
    items: NDArray[np.int32]  # [lists, length]: indices into `keys`, newest first, and then UNFILLED
    of_rows: NDArray[np.int32]  # which list each row has
    lengths: NDArray[np.int64]  # of each list


@dataclass(frozen=True)
class Feature(ABC):
    """One feature of a spec. The defaults suit a column that callers send as text."""

    # What `freshrank check` calls this kind.
    TITLE: ClassVar[str]
    # The data checks that compare it with recent days.
    CHECKS: ClassVar[tuple[DataCheck, ...]] = ()
    # Whether all features of this kind are computed from others.
    IS_COMPUTED: ClassVar[bool] = False

    name: str

    @classmethod
    @abstractmethod
    def declared_in(cls, section: Features, setting: Setting) -> list[Self]:
        """Return the features of this kind that a spec declares."""

    @property
    def is_logged(self) -> bool:
        """False for a feature that is computed from others, and has no column or model input of its own."""
        return not self.IS_COMPUTED

    @property
    def sources(self) -> tuple[str, ...]:
        """The columns that it is made of."""
        return (self.name,)

    @property
    def shown_name(self) -> str:
        return shown_name(self.name)

    def from_logs(self, column: LoggedColumn) -> tuple[pa.Array, list[Problem]]:
        """Convert the logged column to the model's input, and say which rows' values are unusable."""
        return column.as_ids()

    @property
    def request_type(self) -> tuple[Literal["string", "float32"], tuple[int, ...]]:
        """The type and the shape of one row's value in a request."""
        return "string", ()

    def as_sent(self, values: Iterable[Any]) -> list[Any]:
        """Return the values as a request carries them, which is without nulls."""
        return ["" if value is None else value for value in values]

    def summarise(self, values: pa.Array) -> tuple[int, str]:
        """Return how many of these values are present, and a sketch of them for `freshrank check`."""
        present = (texts := values.cast(pa.string())).filter(pc.not_equal(texts, ""))
        return len(present), describe_ids(present)


@dataclass(frozen=True)
class KeyFeature(Feature):
    """A feature with exactly one key in each row."""

    @abstractmethod
    def encode(self, rows: RawRows) -> EncodedKeys: ...


@dataclass(frozen=True)
class ListFeature(Feature):
    """A feature with any number of keys in each row."""

    separator: str

    def encode(self, rows: RawRows) -> EncodedKeys:
        return self.encode_texts(rows.values(self.name))

    @abstractmethod
    def encode_texts(self, texts: pa.Array) -> EncodedKeys: ...


@dataclass(frozen=True)
class DenseFeature(Feature):
    """A feature with a fixed count of numbers in each row, NaN when missing."""

    @property
    @abstractmethod
    def width(self) -> int: ...

    @abstractmethod
    def encode(self, rows: RawRows) -> NDArray[np.float32]:
        """Return the numbers in the shape [width, rows]."""


def describe_ids(ids: pa.Array) -> str:
    values, counts = pc.value_counts(ids).flatten()
    commonest = values.take(pc.array_sort_indices(counts, "descending")[:3]).to_pylist()
    return f"{len(values):,} values, most often " + ", ".join(f"{value!r:.20}" for value in commonest)
