"""What a model and its ancestors have learnt, and what they have passed over."""

from typing import Literal

from freshrank.periods import Period
from freshrank.records.manifest import SLICES_A_CUT, Slice
from freshrank.storage import Value

SkipReason = Literal["history", "quarantine", "rewritten"]


class Coverage(Value):
    learnt: dict[Period, list[int]] = {}  # the indices of the slices
    skipped: dict[Period, SkipReason] = {}  # why the period's other slices were not learnt

    def has_learnt(self, part: Slice) -> bool:
        return part.index in self.learnt.get(part.day, ())

    def overlaps(self, part: Slice) -> bool:
        """Whether its day was learnt under another cut, so that any of its rows may have been."""
        return any(index // SLICES_A_CUT != part.index // SLICES_A_CUT for index in self.learnt.get(part.day, ()))

    def plus(self, slices: list[Slice], skipped: dict[Period, SkipReason]) -> "Coverage":
        learnt = {period: list(indices) for period, indices in self.learnt.items()}
        for part in slices:
            learnt.setdefault(part.day, []).append(part.index)
        return Coverage(learnt=dict(sorted(learnt.items())), skipped=dict(sorted(skipped.items())))
