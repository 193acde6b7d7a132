"""Exact ranking and probability metrics. A metric that cannot be computed is NaN."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def auc(labels: Array, scores: Array, weights: Array | None = None) -> float:
    """The chance that a positive outscores a negative, ties counting half. Uses no buckets."""
    weights = np.ones(len(labels)) if weights is None else weights.astype(np.float64)
    positive = labels > 0
    if not (weights[positive].sum() > 0 and weights[~positive].sum() > 0 and np.isfinite(scores).all()):
        return math.nan
    return float(np.average(_wins(positive, scores, weights)[positive], weights=weights[positive]))


def auc_difference_error(labels: Array, first: Array, second: Array, weights: Array | None = None) -> float:
    """The standard error of the difference of two AUCs on the same rows (DeLong and others, 1988)."""
    weights = np.ones(len(labels)) if weights is None else weights.astype(np.float64)
    positive = labels > 0
    if min(np.count_nonzero(weights[side]) for side in (positive, ~positive)) < 2:
        return math.nan
    gap = _wins(positive, first, weights) - _wins(positive, second, weights)
    variance = 0.0
    for side in (positive, ~positive):
        shares = weights[side] / weights[side].sum()
        variance += ((shares * (gap[side] - shares @ gap[side])) ** 2).sum() / (1 - shares @ shares)
    return math.sqrt(variance)


def log_loss(labels: Array, scores: Array, weights: Array | None = None) -> float:
    clipped = np.clip(scores.astype(np.float64), 1e-12, 1 - 1e-12)
    return mean(-np.log(np.where(labels > 0, clipped, 1 - clipped)), weights)


def mean(values: Array, weights: Array | None = None) -> float:
    return (
        float(np.average(values.astype(np.float64), weights=weights)) if weights is None or weights.any() else math.nan
    )


def _wins(positive: Array, scores: Array, weights: Array) -> Array:
    """For each row, the share of the other class that it is ranked rightly against."""
    distinct, rank = np.unique(scores, return_inverse=True)

    def share_below(side: Array) -> Array:
        mass = np.bincount(rank[side], weights[side], len(distinct))
        return np.asarray((np.cumsum(mass) - mass / 2) / mass.sum())

    return np.where(positive, share_below(~positive)[rank], 1 - share_below(positive)[rank])
