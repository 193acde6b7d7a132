"""Coverage records which slices a model and its ancestors have learnt, and which they have passed over."""

from collections.abc import Iterable
from typing import Literal

from freshrank.periods import Period
from freshrank.records.manifest import SLICES_A_CUT, Manifest, Slice
from freshrank.storage.documents import Value

SkipReason = Literal["history", "quarantine", "rewritten"]
Origin = tuple[str, str]  # what `extraction_settings` gave, and a revision that was extracted with them


class Coverage(Value):
    learnt: dict[Period, list[int]] = {}  # the indices of the slices
    skipped: dict[Period, SkipReason] = {}  # why the period's other slices were not learnt
    left_out: dict[Period, list[int]] = {}  # the slices that there was no time for
    # The revision at which every slice of a period had been learnt. Planning need not read such a manifest again.
    complete: dict[Period, str] = {}
    origins: dict[Period, Origin] = {}  # for each learnt period, the newest records that had the rows as learnt

    def has_learnt(self, part: Slice) -> bool:
        return part.index in self.learnt.get(part.day, ())

    def covers(self, part: Slice) -> bool:
        return self.has_learnt(part) or part.index in self.left_out.get(part.day, ())

    def overlaps(self, part: Slice) -> bool:
        """Tell whether the slice's day was learnt under other boundaries, so that any of its rows may have been."""
        return any(index // SLICES_A_CUT != part.index // SLICES_A_CUT for index in self.learnt.get(part.day, ()))

    def plus(self, slices: list[Slice], skipped: dict[Period, SkipReason], manifests: Iterable[Manifest]) -> "Coverage":
        """Return the coverage once `slices`, which come from these manifests, have been learnt too."""
        grown = self.model_copy(update={"learnt": _with(self.learnt, slices), "skipped": dict(sorted(skipped.items()))})
        complete = {each.day: each.revision for each in manifests if all(map(grown.has_learnt, each.slices))}
        return grown.model_copy(update={"complete": self.complete | complete})

    def leaving_out(self, slices: list[Slice]) -> "Coverage":
        gone, days = {(part.day, part.index) for part in slices}, {part.day for part in slices}
        kept = {day: [at for at in indices if (day, at) not in gone] for day, indices in self.learnt.items()}
        return Coverage(
            learnt={day: indices for day, indices in kept.items() if indices},
            skipped=self.skipped,
            left_out=_with(self.left_out, slices),
            complete={day: revision for day, revision in self.complete.items() if day not in days},
            origins={day: origin for day, origin in self.origins.items() if kept.get(day)},
        )


def _with(indices: dict[Period, list[int]], slices: list[Slice]) -> dict[Period, list[int]]:
    merged = dict(indices)
    for part in slices:
        merged[part.day] = [*merged.get(part.day, ()), part.index]
    return dict(sorted(merged.items()))
