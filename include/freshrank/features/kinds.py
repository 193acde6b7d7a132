"""The kinds of feature, each of which is one class. Those that hold several ids in a row are in `lists`.

A new kind takes a class, an entry in `KINDS`, its key in the spec's `features`, and its twin in TensorFlow ops in
`freshrank_models.serving.twins`.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from freshrank.features.base import DenseFeature, EncodedKeys, Feature, KeyFeature, RawRows, Setting
from freshrank.features.keys import Keys, cross_keys, encode_values, value_keys
from freshrank.features.lists import FreeText, IdList, ItemSequence
from freshrank.logs.arrays import Problem, in_any_item, relisted
from freshrank.logs.rejections import Reason, Rejection
from freshrank.logs.times import local_times
from freshrank.logs.values import LoggedColumn
from freshrank.spec.features import REQUEST_TIME, Features

# For each part: the seconds in one, how many there are, and which one 1970 began with. Monday is 0.
PARTS = {"hour": (3600, 24, 0), "weekday": (86_400, 7, 3)}


@dataclass(frozen=True)
class Categorical(KeyFeature):
    """An id or a category."""

    TITLE = "categorical"
    CHECKS = ("missing", "unseen")

    @classmethod
    def declared_in(cls, section: Features, setting: Setting) -> list[Self]:
        return [cls(name) for name in section.categorical]

    def encode(self, rows: RawRows) -> EncodedKeys:
        keys, indices = encode_values(self.name, rows.values(self.name))
        is_empty = keys == value_keys(self.name, pa.array([""]))
        return EncodedKeys(keys, indices, missing=int(is_empty[indices].sum()) if is_empty.any() else 0)


@dataclass(frozen=True)
class Cross(KeyFeature):
    """A combination of categorical features, which gets table rows of its own."""

    TITLE = "cross"
    IS_COMPUTED = True

    columns: tuple[str, ...]
    is_wide: bool  # then only its wide weights are used

    @classmethod
    def declared_in(cls, section: Features, setting: Setting) -> list[Self]:
        return [
            cls("\x1f".join(columns), tuple(columns), columns not in section.crosses) for columns in section.all_crosses
        ]

    @property
    def sources(self) -> tuple[str, ...]:
        return self.columns

    def encode(self, rows: RawRows) -> EncodedKeys:
        parts = [part.keys[part.indices] for part in map(rows.keys, self.columns)]
        encoded = pc.dictionary_encode(pa.array(cross_keys(self.columns, parts)))
        return EncodedKeys(encoded.dictionary.to_numpy(), encoded.indices.to_numpy(), missing=0)


@dataclass(frozen=True)
class RequestTime(Feature):
    """The input that the parts are made of: seconds since 1970, as text. Extraction fills it from `logs.time`."""

    TITLE = "time"

    @classmethod
    def declared_in(cls, section: Features, setting: Setting) -> list[Self]:
        return [cls(REQUEST_TIME)] if section.time else []

    def summarise(self, values: pa.Array) -> tuple[int, str]:
        return len(values), "seconds since 1970"


@dataclass(frozen=True)
class TimePart(KeyFeature):
    """The hour or the weekday at which a row was shown, in the logs' time zone."""

    TITLE = "time"
    IS_COMPUTED = True

    part: str
    timezone: str

    @classmethod
    def declared_in(cls, section: Features, setting: Setting) -> list[Self]:
        return [cls(f"{REQUEST_TIME}\x1f{part}", part, setting.timezone) for part in section.time]

    @property
    def keys(self) -> Keys:
        """Return the key of each hour or weekday."""
        return value_keys(self.name, pa.array(map(str, range(PARTS[self.part][1]))))

    def encode(self, rows: RawRows) -> EncodedKeys:
        (length, count, first), times = PARTS[self.part], rows.values(REQUEST_TIME).cast(pa.int64()).to_numpy()
        seconds = local_times(times * 1_000_000, self.timezone) // 1_000_000
        used, indices = np.unique((seconds // length + first) % count, return_inverse=True)
        return EncodedKeys(self.keys[used], indices, missing=0)


@dataclass(frozen=True)
class KeyColumn(Feature):
    """A column of ids that a counter or a sequence goes by. Callers send it, but it gets no embeddings."""

    TITLE = "key"

    @classmethod
    def declared_in(cls, section: Features, setting: Setting) -> list[Self]:
        return [cls(name) for name in section.keys_only]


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


@dataclass(frozen=True)
class Vector(DenseFeature):
    """A list of numbers of a fixed length, such as an embedding that another model has made."""

    TITLE = "vector"
    CHECKS = ("missing",)

    length: int

    @classmethod
    def declared_in(cls, section: Features, setting: Setting) -> list[Self]:
        return [cls(name, length) for name, length in section.vectors.items()]

    @property
    def width(self) -> int:
        return self.length

    def from_logs(self, column: LoggedColumn) -> tuple[pa.Array, list[Problem]]:
        """Read a list column, or text such as `[0.5, -1]` or `0.5 -1`. An empty vector is missing."""
        lists = column.values
        if not pa.types.is_list(lists.type) or lists.type.value_type == pa.string():
            lists = relisted(lists, pc.fill_null(lists.flatten(), "nan")) if pa.types.is_list(lists.type) else lists
            text = pc.binary_join(lists, " ") if pa.types.is_list(lists.type) else column.as_text()
            text = pc.utf8_trim_whitespace(pc.replace_substring_regex(text, r"[\s,;|\[\]]+", " "))
            lists = pc.split_pattern(pc.if_else(pc.equal(text, ""), None, text), " ")
        entries, unreadable = replace(column, values=lists.flatten()).as_numbers()
        lengths = pc.fill_null(pc.list_value_length(lists), 0).to_numpy()
        vectors = pc.if_else(lengths == self.length, relisted(lists, entries), None)
        unusable = (lengths > 0) & (lengths != self.length) | in_any_item(lists, unreadable[-1][0])
        return vectors, [(unusable, Rejection(Reason.NOT_A_VECTOR, self.name, self.length))]

    def encode(self, rows: RawRows) -> NDArray[np.float32]:
        vectors = rows.values(self.name)
        dense = np.full((len(vectors), self.length), np.nan, np.float32)
        entries = as_floats(pc.list_flatten(vectors))
        dense[vectors.is_valid().to_numpy(zero_copy_only=False)] = entries.reshape(-1, self.length)
        return dense.T

    @property
    def request_type(self) -> tuple[Literal["float32"], tuple[int, ...]]:
        return "float32", (self.length,)

    def as_sent(self, values: Iterable[Any]) -> list[Any]:
        return [[math.nan if entry is None else entry for entry in value or [None] * self.length] for value in values]

    def summarise(self, values: pa.Array) -> tuple[int, str]:
        return len(values) - values.null_count, f"{self.length} numbers"


@dataclass(frozen=True)
class Counter(DenseFeature):
    """Counts of how often a key has lately been shown, and how often each label followed.

    A row has the hours since its key was first seen, and for each window the impressions and each label's count.
    A key that was not shown within the longest window is unknown: its age is missing, and its counts are zero.
    The model works the smoothed rates out from the counts.
    """

    TITLE = "counter"
    IS_COMPUTED = True

    by: tuple[str, ...]
    windows: tuple[str, ...]
    labels: tuple[str, ...]

    @classmethod
    def declared_in(cls, section: Features, setting: Setting) -> list[Self]:
        return [
            cls(name, tuple(options.by), tuple(options.windows), tuple(setting.labels))
            for name, options in section.counters.items()
        ]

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


# By their keys in the spec. Records and checkpoints hold the features in this order.
KINDS: dict[str, type[Feature]] = {
    "categorical": Categorical,
    "numeric": Numeric,
    "multi": IdList,
    "crosses": Cross,
    "vectors": Vector,
    "text": FreeText,
    "time": TimePart,
    "counters": Counter,
    "sequences": ItemSequence,
}


def features_of(section: Features, setting: Setting) -> list[Feature]:
    kinds: list[type[Feature]] = [*KINDS.values(), KeyColumn, RequestTime]
    return [feature for kind in kinds for feature in kind.declared_in(section, setting)]
