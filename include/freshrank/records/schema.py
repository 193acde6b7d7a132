"""What the columns of a record mean."""

import keyword
import re
from functools import cached_property

from freshrank.spec import Features, Spec
from freshrank.storage import Value

GROUP = "_group"
_LEGAL = re.compile(r"[A-Za-z][A-Za-z0-9_]*")
# A signature's inputs become Python arguments, and must differ in more than case.
_RESERVED = {"self", *map(str.lower, keyword.kwlist)}


def label_column(name: str) -> str:
    return f"_label_{name}"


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
