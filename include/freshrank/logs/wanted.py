"""Describes which columns a reader is asked for."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from freshrank.spec import Spec
from freshrank.spec.names import folded, mentioned


@dataclass(frozen=True)
class Wanted:
    names: Collection[str]  # as the spec spells them; many words of an expression will be no column
    lists: Collection[str] = ()  # those that the spec uses as lists
    every: bool = False  # the other columns too
    rows: int | None = None  # set if only about this many first rows of a file will be read
    outcomes: Collection[str] = ()  # those of `names` that the labels are made of
    ids: Collection[str] = ()  # those that are categorical features, whose text may stay dictionary-encoded

    @classmethod
    def of(cls, spec: Spec, rows: int | None = None) -> "Wanted":
        expand = spec.logs.expand
        lists = [*spec.features.multi, *spec.features.vectors, *([expand.shown, expand.clicked] if expand else [])]
        outcomes = mentioned(text for source in spec.labels.values() for text in spec.logs.definition(source))
        return cls(spec.mentioned_columns, lists, rows=rows, outcomes=outcomes, ids=spec.features.categorical)

    def covers(self, path: str) -> bool:
        """Say whether a nested field such as `user.id` is wanted, is part of what is, or holds something that is."""
        steps = path.split(".")
        above = (folded(".".join(steps[:depth])) for depth in range(1, len(steps)))
        return self.every or folded(path) in self._beginnings or not self._folded.isdisjoint(above)

    def is_list(self, path: str) -> bool:
        return folded(path) in map(folded, self.lists)

    @cached_property
    def _folded(self) -> set[str]:
        return set(map(folded, self.names)) - {""}

    @cached_property
    def _beginnings(self) -> set[str]:
        return {name[:length] for name in self._folded for length in range(1, len(name) + 1)}
