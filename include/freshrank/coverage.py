"""What a model and its ancestors have learnt, and what they have passed over."""

from typing import Literal

from freshrank.periods import Period
from freshrank.records.manifest import SLICES_A_CUT, Slice
from freshrank.storage import Value

SkipReason = Literal["history", "quarantine", "rewritten"]


class Coverage(Value):
    learnt: dict[Period, list[int]] = {}  # the indices of the slices
    skipped: dict[Period, SkipReason] = {}  # why the period's other slices were not learnt
    left_out: dict[Period, list[int]] = {}  # the slices that there was no time for

    def has_learnt(self, part: Slice) -> bool:
        return part.index in self.learnt.get(part.day, ())

    def covers(self, part: Slice) -> bool:
        return self.has_learnt(part) or part.index in self.left_out.get(part.day, ())

    def overlaps(self, part: Slice) -> bool:
        """Whether its day was learnt under another cut, so that any of its rows may have been."""
        return any(index // SLICES_A_CUT != part.index // SLICES_A_CUT for index in self.learnt.get(part.day, ()))

    def plus(self, slices: list[Slice], skipped: dict[Period, SkipReason]) -> "Coverage":
        learnt = _with(self.learnt, slices)
        return Coverage(learnt=learnt, skipped=dict(sorted(skipped.items())), left_out=self.left_out)

    def leaving_out(self, slices: list[Slice]) -> "Coverage":
        gone = {(part.day, part.index) for part in slices}
        kept = {day: [at for at in indices if (day, at) not in gone] for day, indices in self.learnt.items()}
        learnt = {day: indices for day, indices in kept.items() if indices}
        return Coverage(learnt=learnt, skipped=self.skipped, left_out=_with(self.left_out, slices))


def _with(indices: dict[Period, list[int]], slices: list[Slice]) -> dict[Period, list[int]]:
    merged = {day: list(own) for day, own in indices.items()}
    for part in slices:
        merged.setdefault(part.day, []).append(part.index)
    return dict(sorted(merged.items()))
