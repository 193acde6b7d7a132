"""What the columns of a record mean."""

import keyword
import math
import re
from collections.abc import Iterable
from functools import cached_property
from itertools import accumulate
from typing import Any

from freshrank.spec import Features, Spec
from freshrank.storage import Value

GROUP, SEGMENT, WEIGHT = "_group", "_segment", "_weight"
# In place of the group's key, for a row that names none.
ANONYMOUS = 0
_LEGAL = re.compile(r"[A-Za-z][A-Za-z0-9_]*")
# A signature's inputs become Python arguments, and must differ in more than case.
_RESERVED = {"self", *map(str.lower, keyword.kwlist)}


def label_column(name: str) -> str:
    return f"_label_{name}"


def segment_column(number: int) -> str:
    return f"{SEGMENT}_{number}"


class Schema(Value):
    """A *field* is anything with keys: the categorical features, then the crosses, then the lists."""

    features: Features
    labels: list[str]

    @classmethod
    def of(cls, spec: Spec) -> "Schema":
        return cls(features=spec.features, labels=list(spec.labels))

    @property
    def single_fields(self) -> int:
        """How many fields have exactly one key in each row."""
        return len(self.features.categorical) + len(self.features.crosses)

    @property
    def fields(self) -> int:
        return self.single_fields + len(self.features.multi)

    @property
    def numbers(self) -> int:
        """The numeric features, then every entry of every vector."""
        return len(self.features.numeric) + sum(self.features.vectors.values())

    @property
    def number_starts(self) -> tuple[int, ...]:
        """Where each numeric feature, and then each vector, begins among the numbers."""
        widths = [1] * len(self.features.numeric) + [*self.features.vectors.values()]
        return tuple(accumulate(widths, initial=0))[:-1]

    @property
    def served_inputs(self) -> dict[str, str]:
        return {column: name for column, name in self.inputs.items() if column not in self.features.training_only}

    def as_sent(self, column: str, values: Iterable[Any]) -> list[Any]:
        """A column's values as a request carries them, which is without nulls."""
        if length := self.features.vectors.get(column):
            return [[math.nan if x is None else x for x in value or [None] * length] for value in values]
        missing = math.nan if column in self.features.numeric else ""
        return [missing if value is None else value for value in values]

    @cached_property
    def inputs(self) -> dict[str, str]:
        """The model's input for each column: the column's own name wherever TensorFlow allows it."""
        names: dict[str, str] = {}
        taken = set(_RESERVED)
        # Columns whose names will do go first, so that a repaired name never displaces one of them.
        for column in sorted(self.features.columns, key=lambda column: not _LEGAL.fullmatch(column)):
            name = re.sub(r"[^A-Za-z0-9_]", "_", column)
            name = name if name[0].isalpha() else f"x{name}"
            while name.lower() in taken:
                name += "_"
            names[column] = name
            taken.add(name.lower())
        return {column: names[column] for column in self.features.columns}
