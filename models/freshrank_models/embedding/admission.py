"""Decides from their counts which keys get an embedding row, before training starts."""

import numpy as np

from freshrank.records.key_counts import KeyCounts
from freshrank.spec import KeyTable, days_in
from freshrank_models.embedding.key_map import KeyMap

# Under the cap, an occurrence is worth half as much for each week since the key was last seen.
HALF_LIFE_DAYS = 7


def admit(fields: int, counts: KeyCounts, rules: KeyTable) -> tuple[KeyMap, KeyCounts]:
    """Return the key map to train with, and the counts to store for the next run.

    The counts cover the admitted keys, and up to `max_rows` more that may be admitted later.
    """
    if not len(counts.keys):
        return KeyMap(fields, counts.keys), counts
    age = counts.last_seen.max() - counts.last_seen
    worth = np.log2(counts.counts) - age / HALF_LIFE_DAYS
    alive, frequent = age < days_in(rules.expire_after), counts.counts >= rules.min_count

    def best(candidates: np.ndarray) -> np.ndarray:
        at = np.flatnonzero(candidates)
        chosen = np.zeros_like(candidates)
        chosen[at[np.argsort(-worth[at], kind="stable")[: rules.max_rows]] if len(at) > rules.max_rows else at] = True
        return chosen

    admitted = best(alive & frequent)
    return KeyMap(fields, counts.keys[admitted]), counts.only(admitted | best(alive & ~admitted))
