"""Tells copies from rows that are merely alike, by how often rows repeat and whether their labels do too.

Independent draws from any population obey two bounds. Of the rows that have at most two others like them, no more than
41% have exactly one. And pairs cannot be common unless triples are too. Copies break both, and repeat their label.
"""

from dataclasses import astuple, dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

CHANCE = 1e-4
# Fewer copies than this share of the rows cannot lift a holdout's AUC.
LEAST_SHARE = 0.02
# These leave room for events that come in bursts, and for labels that follow closely from the features.
MOST_PAIRED, TRIPLES_MARGIN, LEAST_DISAGREEING = 0.5, 3, 0.3
# The repeats of a precise time are copies only if there are so many times more than chance would give.
EXCESS = 10
# Separate impressions disagree at least this often, and at least this share as often as unrelated rows would.
FEWEST_DISAGREEING, AS_UNRELATED, UPDATES_SHARE = 5, 0.4, 0.9


def are_separate(false: int, differing: int, true: int, turning_true: int) -> bool:
    """Tell from the labels of some rows and their repeats whether each had an outcome of its own.

    Copies agree. Where a row is logged again with its click, the two differ, but always in the same way.
    """
    if differing < FEWEST_DISAGREEING:
        return False
    pairs = false + differing + true
    rate, are_updates = (true + differing / 2) / pairs, max(turning_true / differing, differing / pairs) > UPDATES_SHARE
    return differing >= AS_UNRELATED * 2 * rate * (1 - rate) * pairs and not are_updates


@dataclass(frozen=True)
class Repeats:
    """Counts that add up over any ranges of fingerprints. Each list has the whole day's, and then its newest rows'."""

    # The groups of one, two, three and more alike rows. For the newest rows, the rows in such groups.
    sizes: NDArray[np.int64] = field(default_factory=lambda: np.zeros((2, 4), np.int64))
    # The pairs whose labels are both false, differ, or are both true. A third list has the repeats in any group.
    labels: NDArray[np.int64] = field(default_factory=lambda: np.zeros((3, 3), np.int64))
    expected: float = 0  # how many rows would repeat another's ids and time by chance

    @classmethod
    def of(
        cls,
        alike: NDArray[np.int64],
        sums: NDArray[np.int64],
        is_newest: NDArray[np.bool_],
        is_first: NDArray[np.bool_],
        chances: NDArray[np.float64],
    ) -> Self:
        """Given for each row the size of its group, and for a repeat 1 plus the sum of its label and the first's."""
        sizes = [np.bincount(np.minimum(alike[which], 4), minlength=5)[1:] for which in (is_first, is_newest)]
        pairs = alike == 2
        labels = [np.bincount(own, minlength=4)[1:] for own in (sums[pairs], sums[pairs & is_newest], sums)]
        return cls(np.array(sizes), np.array(labels), float(chances.sum()))

    def __add__(self, other: Self) -> Self:
        return type(self)(*(ours + theirs for ours, theirs in zip(astuple(self), astuple(other), strict=True)))

    @property
    def are_copies(self) -> bool:
        """Tell whether rows that repeat another's features and precise time are too many to be distinct events."""
        from scipy.special import pdtrc

        (false, differing, true), repeats = self.labels[2], self.labels[2].sum()
        is_beyond_chance = repeats > EXCESS * self.expected and pdtrc(repeats - 1, self.expected) < 10 * CHANCE
        return bool(is_beyond_chance and differing <= min(false, true) * LEAST_DISAGREEING)

    @property
    def suspected_share(self) -> float:
        """Return the share of the day's distinct rows that come twice, or 0 if chance explains them."""
        (singles, pairs, triples, _), newest = self.sizes
        (agreeing, newest_agreeing, _), (differing, newest_differing, _) = self.labels[:, ::2].min(1), self.labels[:, 1]
        is_suspect = False
        if newest_agreeing > newest_differing or agreeing > differing:
            from scipy.special import bdtr, bdtrc, pdtr

            fewest_triples = pairs**2 / TRIPLES_MARGIN / max(singles, 1)
            too_alike = triples < fewest_triples and bdtr(differing, differing + agreeing, LEAST_DISAGREEING) < CHANCE
            is_common = agreeing > differing and pairs >= LEAST_SHARE * (singles + pairs)
            is_suspect = (is_common and (too_alike or pdtr(triples, fewest_triples) < CHANCE)) or (
                newest_agreeing > newest_differing and bdtrc(newest[1] - 1, newest[:3].sum(), MOST_PAIRED) < CHANCE
            )
        return float(pairs / self.sizes[0].sum()) if is_suspect else 0
