"""Judges whether a model's mean score fits a label's rate, given how much that rate moves between slices.

Distances are in log odds, which are as sharp for a common label as for a rare one.
"""

import math
from collections.abc import Sequence

from freshrank.evaluation.metrics import Scores
from freshrank.records.manifest import Slice
from freshrank.storage.documents import Value

# The recent slices are about a day's, and the newest are the last of those.
RECENT_SLICES, NEWEST_SLICES = 20, 3
# However much the rate moves, that excuses no more than twice or half the odds.
MOST_DRIFT = math.log(2)
SPREADS = 2


class Drift(Value):
    """How a label's rate moves. It is measured on the labels alone, so no model can widen its own allowance."""

    rate: float = math.nan  # in the recent training slices
    shift: float = 0  # from the holdout's rate to that one
    spread: float = 0  # the standard deviation between those slices, beyond their sampling noise

    @classmethod
    def of(cls, train: Sequence[Slice], holdout: Sequence[Slice], label: int) -> "Drift":
        if not (recent := [part for part in train[-RECENT_SLICES:] if part.known(label)]):
            return cls()
        rate, judged = label_rate(recent, label), log_odds(label_rate(holdout, label))
        variance, rows = rate * (1 - rate), sum(part.known(label) for part in recent)
        squares = sum((part.positives(label) - rate * part.known(label)) ** 2 / part.known(label) for part in recent)
        spread = math.sqrt(max(squares - (len(recent) - 1) * variance, 0) / rows) / variance
        # After a long drift, only the newest slices say what the rate is. A still larger move is likelier a fault.
        if MOST_DRIFT < abs(log_odds(rate) - judged) < 2 * MOST_DRIFT:
            rate = label_rate(recent[-NEWEST_SLICES:], label)
        return cls(rate=rate, shift=log_odds(rate) - judged, spread=spread)

    def allowance(self, off: float, has_baseline: bool) -> float:
        """Return how far the rate's movement excuses a model that is `off`.

        Without a baseline to do better, a model may also keep to the rate that it has learnt.
        """
        learnt = 0 if has_baseline or off * self.shift < 0 else abs(self.shift)
        return min(SPREADS * self.spread + learnt, MOST_DRIFT)


def label_rate(slices: Sequence[Slice], label: int) -> float:
    """Return the share of positives among the known rows, smoothed so that it is never 0 or 1."""
    return (sum(part.positives(label) for part in slices) + 0.5) / (sum(part.known(label) for part in slices) + 1)


def log_odds(chance: float) -> float:
    return math.log(chance / (1 - chance)) if 0 < chance < 1 else math.nan


def miscalibration(scores: Scores) -> float:
    """Return how far the mean score is above the rate. A class that never occurs counts as half a row."""
    least = 0 if scores.rarer else 0.5 / scores.rows
    return log_odds(scores.mean_score) - log_odds(min(max(scores.rate, least), 1 - least))
