"""Tells whether an attribute of a key knows the outcomes of that key's rows.

An honest attribute can at best know a key's true rate. Two keys of about the same attribute must then still differ in
their clicks as much as chance makes them. If they differ less, the attribute was computed from those very clicks.
"""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

Counts = NDArray[np.int64]
# Neighbours must be this much more alike than chance makes them, however many keys there are.
MOST_UNEVENNESS = 0.9
MOST_PAIRS, DRAWS, CAP = 2000, 200, 1
# Among keys that were shown once there is no spread to measure, and only an all but perfect prediction tells.
FEWEST_OF_A_CLASS, MOST_MISTAKES = 20, 0.05
# However few the keys are, an attribute that equals so many different counts is no accident.
FEWEST_COUNTS = 6


def knows_outcomes(values: NDArray[np.float64], shown: Counts, positives: Counts, chance: float) -> bool:
    """Given each key's attribute, in a random order. An honest one is accused at most at this `chance`."""
    if len(np.unique(positives)) >= FEWEST_COUNTS and (values == positives)[positives > 0].mean() > 1 - MOST_MISTAKES:
        return True
    bands, once = np.floor(np.log2(shown)), shown == 1
    near, any_two = (_Pairs(np.lexsort([shown, *by, bands]), shown, positives) for by in ([values], []))
    if len(near.total) and len(any_two.total):
        # Keys may be alike for other reasons, as when each request has exactly one click.
        usual = min(any_two.unevenness.sum() / any_two.by_chance.mean(0).sum(), 1)
        if near.unevenness.sum() < MOST_UNEVENNESS * usual * near.by_chance.mean(0).sum():
            # Chernoff's bound on the chance of so small a sum.
            total = near.unevenness.sum() / usual
            bounds = (t * total + np.log(np.exp(-t * near.by_chance).mean(0)).sum() for t in 2.0 ** np.arange(-3, 5))
            if min(bounds) < np.log(chance):
                return True
    return _separates(values[once], positives[once]) if once.mean() > 0.5 else False


class _Pairs:
    """Neighbours in some order, between whom two or more positives and as many negatives could be shared otherwise."""

    def __init__(self, order: NDArray[np.intp], shown: Counts, positives: Counts) -> None:
        pairs = order[: len(order) // 2 * 2].reshape(-1, 2)
        total, rows = positives[pairs].sum(1), shown[pairs].sum(1)
        pairs = pairs[(total >= 2) & (rows - total >= 2)][:MOST_PAIRS]
        self._sizes, self.total = shown[pairs].T, positives[pairs].sum(1)
        self.unevenness = self._unevenness(positives[pairs[:, 0]])

    @cached_property
    def by_chance(self) -> NDArray[np.float64]:
        """Draw the unevenness that each pair would have if its two keys had the same rate."""
        first, second = self._sizes
        return self._unevenness(np.random.default_rng(0).hypergeometric(first, second, self.total, (DRAWS, len(first))))

    def _unevenness(self, first: Counts) -> NDArray[np.float64]:
        """Return how far the first key is from its share, in variances. The cap keeps a few pairs from deciding."""
        rows = self._sizes.sum(0)
        share = self._sizes[0] / rows
        variance = self.total * share * (1 - share) * (rows - self.total) / (rows - 1)
        return np.asarray(np.minimum((first - self.total * share) ** 2 / variance, CAP))


def _separates(values: NDArray[np.float64], labels: Counts) -> bool:
    if min(labels.sum(), len(labels) - labels.sum()) < FEWEST_OF_A_CLASS:
        return False
    changes = np.count_nonzero(np.diff(labels[np.argsort(values, kind="stable")]))
    return bool(changes < MOST_MISTAKES * 2 * len(labels) * labels.var() + 1)
