"""Describes what the columns of a record mean, and names the model's inputs."""

from __future__ import annotations

import keyword
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from freshrank.spec import Spec
from freshrank.spec.features import Features
from freshrank.storage.documents import Value

# The kinds of feature need NumPy and Arrow. Airflow's side has neither, and still reads documents that hold a schema.
if TYPE_CHECKING:
    from freshrank.features.base import DenseFeature, Feature, KeyFeature, ListFeature
    from freshrank.features.kinds import Counter
    from freshrank.features.lists import ItemSequence

GROUP, REQUEST, SEGMENT, WEIGHT, ROW_ID = "_group", "_request", "_segment", "_weight", "_row_id"
# So many low bits of a row's id are the same whichever features are extracted.
IDENTITY_BITS = 48
# A row that names no group or no request has this in place of the key.
ANONYMOUS = 0
_LEGAL = re.compile(r"[A-Za-z][A-Za-z0-9_]*")
# A signature's inputs become Python arguments, and must differ in more than case.
_RESERVED = {"self", *map(str.lower, keyword.kwlist)}


def label_column(name: str) -> str:
    return f"_label_{name}"


def history_column(name: str) -> str:
    return f"_history_{name}"


def segment_column(number: int) -> str:
    return f"{SEGMENT}_{number}"


class Schema(Value):
    """The features and labels of a record. A *field* is a feature with keys: the single ones, then the lists."""

    features: Features
    labels: list[str]
    timezone: str = "UTC"  # of `features.time`
    hourly: bool = False  # whether the runs are, where there are counters

    @classmethod
    def of(cls, spec: Spec) -> Schema:
        hourly = spec.logs.hourly and bool(spec.features.counters)
        zone = spec.logs.timezone if spec.features.time else "UTC"
        return cls(features=spec.features, labels=list(spec.labels), timezone=zone, hourly=hourly)

    @cached_property
    def all(self) -> list[Feature]:
        from freshrank.features.kinds import features_of

        return features_of(self.features, self)

    @cached_property
    def logged(self) -> dict[str, Feature]:
        """Map each column to its feature. Those that are computed from others are left out."""
        by_name = {feature.name: feature for feature in self.all if feature.is_logged}
        return {column: by_name[column] for column in self.features.inputs}

    @cached_property
    def singles(self) -> list[KeyFeature]:
        from freshrank.features.base import KeyFeature

        return [feature for feature in self.all if isinstance(feature, KeyFeature)]

    @cached_property
    def lists(self) -> list[ListFeature]:
        from freshrank.features.base import ListFeature

        return [feature for feature in self.all if isinstance(feature, ListFeature)]

    @cached_property
    def dense(self) -> list[DenseFeature]:
        from freshrank.features.base import DenseFeature

        return [feature for feature in self.all if isinstance(feature, DenseFeature)]

    @cached_property
    def counters(self) -> list[Counter]:
        from freshrank.features.kinds import Counter

        return [feature for feature in self.all if isinstance(feature, Counter)]

    @cached_property
    def sequences(self) -> list[ItemSequence]:
        from freshrank.features.lists import ItemSequence

        return [feature for feature in self.all if isinstance(feature, ItemSequence)]

    @property
    def from_history(self) -> list[Counter | ItemSequence]:
        """List the features that are computed from earlier rows."""
        return [*self.counters, *(sequence for sequence in self.sequences if sequence.by)]

    @property
    def sequence_items(self) -> int:
        """Count the places for items in a row, over all sequences."""
        return sum(sequence.length for sequence in self.sequences)

    @property
    def single_fields(self) -> int:
        """Count the fields that have exactly one key in each row."""
        return len(self.singles)

    @property
    def fields(self) -> int:
        return len(self.singles) + len(self.lists)

    @property
    def numbers(self) -> int:
        """Count the numbers in a row, over all dense features."""
        return sum(feature.width for feature in self.dense)

    @cached_property
    def field_of(self) -> dict[str, int]:
        return {feature.name: field for field, feature in enumerate((*self.singles, *self.lists))}

    @cached_property
    def wide_only(self) -> list[str]:
        """Name the fields whose vectors the network does not get."""
        from freshrank.features.kinds import Cross

        return [feature.name for feature in self.singles if isinstance(feature, Cross) and feature.is_wide]

    @cached_property
    def number_starts(self) -> dict[str, int]:
        """Map each dense feature to the position of its first number."""
        starts = accumulate((feature.width for feature in self.dense), initial=0)
        return {feature.name: start for feature, start in zip(self.dense, starts, strict=False)}

    @property
    def served_inputs(self) -> dict[str, str]:
        return {column: name for column, name in self.inputs.items() if column not in self.features.training_only}

    def positions_of(self, labels: Sequence[str]) -> list[int | None]:
        """Find another spec's labels among these. If its main one is lacking, the main one here stands in."""
        positions = {name: at for at, name in enumerate(self.labels)}
        return [positions.get(name, None if at else 0) for at, name in enumerate(labels)]

    def as_sent(self, column: str, values: Iterable[Any]) -> list[Any]:
        """Return a column's values as a request carries them."""
        return self.logged[column].as_sent(values)

    @cached_property
    def inputs(self) -> dict[str, str]:
        """Map each column to the name of the model's input, which is the same wherever TensorFlow allows it."""
        return input_names(self.features.inputs)


def input_names(columns: Sequence[str], taken: Iterable[str] = ()) -> dict[str, str]:
    names, used = {}, {*_RESERVED, *map(str.lower, taken)}
    # Columns whose names will do go first, so that a repaired name never displaces one of them.
    for column in sorted(columns, key=lambda column: not _LEGAL.fullmatch(column)):
        name = re.sub(r"[^A-Za-z0-9_]", "_", column)
        name = name if name[0].isalpha() else f"x{name}"
        while name.lower() in used:
            name += "_"
        names[column] = name
        used.add(name.lower())
    return {column: names[column] for column in columns}
