"""Decides from their counts which keys get an embedding row, before training starts."""

import numpy as np
from numpy.typing import NDArray

from freshrank.records.key_counts import KeyCounts
from freshrank.spec import KeyTable, days_in
from freshrank_models.distributed.workers import WorkerGroup
from freshrank_models.embedding.key_map import KeyMap

# Under the cap, an occurrence is worth half as much for each week since the key was last seen.
HALF_LIFE_DAYS = 7


def admit(
    fields: int, counts: KeyCounts, rules: KeyTable, workers: WorkerGroup = WorkerGroup()
) -> tuple[KeyMap, KeyCounts]:
    """Return the key map to train with, and the counts to store for the next run.

    The counts cover the admitted keys, and up to `max_rows` more that may be admitted later. Each worker passes the
    counts of its own keys, and together they admit the very keys that one would.
    """
    age = workers.each([counts.last_seen.max(initial=np.iinfo(np.int32).min)]).max() - counts.last_seen
    worth = np.log2(counts.counts) - age / HALF_LIFE_DAYS
    alive, frequent = age < days_in(rules.expire_after), counts.counts >= rules.min_count
    admitted = _best(alive & frequent, worth, rules.max_rows, workers)
    waiting = _best(alive & ~admitted, worth, rules.max_rows, workers)
    return KeyMap(fields, counts.keys[admitted]), counts.only(admitted | waiting)


def _best(
    candidates: NDArray[np.bool_], worth: NDArray[np.float64], most: int, workers: WorkerGroup
) -> NDArray[np.bool_]:
    """Choose the `most` worthiest of all workers' candidates. Among equals, the lower keys are chosen."""
    if workers.each([int(candidates.sum())]).sum() <= most:
        return candidates
    histogram = np.concatenate(workers.gather(np.column_stack(np.unique(worth[candidates], return_counts=True))))
    levels, sizes = histogram[np.argsort(-histogram[:, 0])].T
    threshold = levels[np.searchsorted(np.cumsum(sizes), most)]
    chosen, tied = candidates & (worth > threshold), np.flatnonzero(candidates & (worth == threshold))
    room = most - sizes[levels > threshold].sum() - workers.each([len(tied)])[: workers.rank].sum()
    chosen[tied[: max(int(room), 0)]] = True
    return np.asarray(chosen)
