"""Scored rows, and what is measured of them. A metric that cannot be computed is NaN."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from freshrank.records.schema import ANONYMOUS
from freshrank.storage import Value

Array = NDArray[Any]
# With fewer groups than this, their spread says little.
MIN_GROUPS = 30


class Scored(NamedTuple):
    labels: NDArray[np.bool_]  # [rows, labels]
    scores: NDArray[np.float32]  # [rows, labels]
    weights: NDArray[np.float32]  # [rows]
    groups: NDArray[np.int64]  # [rows], keys
    segments: NDArray[np.int64]  # [rows, segments], keys

    @classmethod
    def of(cls, labels: Array, scores: Array, weights: Array | None = None) -> "Scored":
        """Independent rows with one label."""
        count = len(labels)
        weights = np.ones(count, np.float32) if weights is None else weights
        return cls(labels[:, None] > 0, scores[:, None], weights, np.full(count, ANONYMOUS), np.empty((count, 0), int))


class Scores(Value):
    """One model on one label. Errors are standard errors, and allow for the rows of one group being alike."""

    rows: int
    positives: int
    units: int  # the groups, or rows, that the errors take to be independent
    rate: float
    auc: float
    auc_error: float
    gap_error: float  # of this AUC less the candidate's
    user_auc: float  # the mean over groups that have both classes, by their weight
    log_loss: float
    mean_score: float
    mean_error: float  # of `mean_score` less `rate`

    @property
    def normalised_entropy(self) -> float:
        """Log loss, over that of always predicting the rate."""
        rate = self.rate
        return self.log_loss / -(rate * math.log(rate) + (1 - rate) * math.log1p(-rate)) if 0 < rate < 1 else math.nan

    @property
    def calibration(self) -> float:
        return self.mean_score / self.rate if self.rate else math.nan

    @property
    def log_odds_off(self) -> float:
        """Unlike `calibration`, this is as sharp for a common label as for a rare one."""
        if not (0 < self.rate < 1 and 0 < self.mean_score < 1):
            return math.nan
        return math.log(self.mean_score / (1 - self.mean_score) * (1 - self.rate) / self.rate)


class Bin(Value):
    """Sums of weight over rows of about the same score."""

    positive: float
    negative: float
    predicted: float
