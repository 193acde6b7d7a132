"""Works out a model's explanation from its scores with each feature shuffled."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from freshrank.evaluation.explanation import Explanation, WeakSlice, Worth
from freshrank.evaluation.scoreboard import scoreboard
from freshrank.evaluation.scored import Scored

ERRORS = 2
WORST_SLICES, LEAST_OF_EACH_CLASS, LARGEST_SHARE = 5, 25, 0.9


def explained(
    scored: Scored, shuffled: Iterable[tuple[str, NDArray[np.float32]]], slices: Mapping[tuple[str, str], NDArray[Any]]
) -> Explanation:
    """Given one label's scores with each feature shuffled, and the rows of each feature's value."""
    scored, names = scored.without_requests(), list[str]()
    with scoreboard() as board:
        board.add("", [scored])
        for name, scores in shuffled:
            names.append(name)
            board.add(str(len(names)), [scored._replace(scores=scores)])
        whole, *others = (parts[0] for parts in board.measure(0).values())
    drops = ((name, whole.auc - own.auc, ERRORS * own.gap_error) for name, own in zip(names, others, strict=True))
    worths = [Worth(name=name, auc_drop=drop, low=drop - margin, high=drop + margin) for name, drop, margin in drops]
    return Explanation(
        rows=whole.rows,
        auc=whole.auc,
        features=sorted((each for each in worths if math.isfinite(each.auc_drop)), key=lambda each: -each.auc_drop),
        worst_slices=[each for each in _weakest_first(scored, slices) if each.auc < whole.auc][:WORST_SLICES],
    )


def _weakest_first(scored: Scored, slices: Mapping[tuple[str, str], NDArray[Any]]) -> list[WeakSlice]:
    """Order by the top of each AUC's interval, so that a small slice does not lead by chance."""
    large = [
        (name, rows)
        for name, rows in slices.items()
        if np.bincount(scored.labels[rows, 0], minlength=2)[:2].min() >= LEAST_OF_EACH_CLASS
        and rows.mean() < LARGEST_SHARE
    ]
    if not large:
        return []
    with scoreboard(segment_keys=[range(len(large))]) as board:
        parts = (
            scored.only(rows)._replace(segments=np.full((rows.sum(), 1), at)) for at, (_, rows) in enumerate(large)
        )
        board.add("", [Scored.joined(parts)])
        found = board.measure(0, 0)[""]
    weak = (
        WeakSlice(
            feature=large[at][0][0],
            value=large[at][0][1],
            rows=own.rows,
            auc=own.auc,
            margin=ERRORS * own.auc_error,
            calibration=own["calibration"],
        )
        for at, own in sorted(found.items())
    )
    return sorted((each for each in weak if math.isfinite(each.margin)), key=lambda each: each.auc + each.margin)
