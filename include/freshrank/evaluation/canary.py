"""Measures what the logs say was served: a challenger's gain on real clicks, and the skew of logged scores.

The gain has an interval that may be looked at every day. Users are hashed into buckets, which are the independent
units: a user may return, and may meet both models. Each row is taken against the click rate of its window of time, so
that neither the hour nor the day can favour one model.
"""

import math
from collections.abc import Collection, Iterable

import numpy as np
from numpy.typing import NDArray

from freshrank.evaluation.live_quality import Readout, Skew
from freshrank.labels import UNKNOWN_LABEL
from freshrank.records.row_hashes import mixed
from freshrank.records.schema import ANONYMOUS
from freshrank.records.shards import ServedRows

BUCKETS = 200
# How often a challenger that is as good as the live model may be called better or worse, over all looks together.
FALSE_CALLS = 0.05
# Look k may use up FALSE_CALLS * n / ((k + n - 1) * (k + n)), and so the first n looks get half.
EARLY_LOOKS = 5
# With fewer buckets, or fewer clicks to be expected, on either side, nothing is concluded.
FEWEST_BUCKETS, FEWEST_CLICKS = 20, 30

# Its axes are the model (live, challenger), the bucket, and then four sums over rows: the weight, the clicks, the
# clicks above the window's rate, and the weight times the other model's share of the window.
Sums = NDArray[np.float64]
# A logged score differs if it is off by more than this share of the recomputed one, beyond its own rounding.
SCORE_TOLERANCE = 0.02
QUIET_SHARE = 0.25


def no_sums() -> Sums:
    return np.zeros((2, BUCKETS, 4))


def sums_of(shards: Iterable[ServedRows], live: int, challengers: Collection[int]) -> Sums:
    """Sum up the rows of one slice, in those windows in which both models had users."""
    windows: dict[int, Sums] = {}
    for rows in shards:
        is_challenger = np.isin(rows.versions, list(challengers))
        kept = (is_challenger | (rows.versions == live)) & (rows.users != ANONYMOUS) & (rows.labels != UNKNOWN_LABEL)
        cells = is_challenger[kept] * BUCKETS + (mixed(rows.users[kept]) % np.uint64(BUCKETS)).astype(np.int64)
        names, at = np.unique(rows.windows[kept], return_inverse=True)
        by_window = np.zeros((len(names), 2, BUCKETS, 4))
        for place, values in enumerate((rows.weights[kept], rows.weights[kept] * rows.labels[kept])):
            totals = np.bincount(at * 2 * BUCKETS + cells, values, len(names) * 2 * BUCKETS)
            by_window[..., place] = totals.reshape(-1, 2, BUCKETS)
        windows |= {name: windows.get(name, 0) + sums for name, sums in zip(names.tolist(), by_window, strict=True)}
    total = no_sums()
    for sums in windows.values():
        if (weights := sums[..., 0].sum(1)).all():
            sums[..., 2] = sums[..., 1] - sums[..., 0] * sums[..., 1].sum() / weights.sum()
            sums[..., 3] = sums[..., 0] * weights[::-1, None] / weights.sum()
            total += sums
    return total


def read_out(earlier: Readout | None, period: Sums, live: int, challengers: list[int]) -> Readout:
    """Add a period in which both models had users."""
    sums = period + (np.reshape(earlier.sums, period.shape) if earlier else 0)
    looks, (weights, clicks, excess, overlap) = earlier.looks + 1 if earlier else 1, sums.transpose(2, 0, 1)
    totals = weights.sum(1)
    means, rates = excess.sum(1) / totals, clicks.sum(1) / totals
    # A window's rate takes in some of the difference. This gives it back, as Mantel and Haenszel's estimate does.
    scale = totals.prod() / totals.sum() / overlap[1].sum()
    rate, gain = clicks.sum() / totals.sum(), float(scale * (means[1] - means[0]))
    is_enough = np.count_nonzero(weights, 1).min() >= FEWEST_BUCKETS
    is_enough &= min(rate, 1 - rate) * totals.min() >= FEWEST_CLICKS
    influences = scale * (excess - means[:, None] * weights) / totals[:, None]
    # A bucket that holds much of a side's weight pulls that side's mean towards itself, which hides its noise.
    margin = _margin(influences / (1 - weights / totals[:, None]), looks) if is_enough else math.nan
    return Readout(
        live=live,
        challengers=challengers,
        looks=looks,
        rates=(rates[0], rates[1]),
        gain=gain,
        low=gain - margin,
        high=gain + margin,
        sums=sums.round(4).ravel().tolist(),
    )


def _margin(influences: NDArray[np.float64], look: int) -> float:
    """Where a few buckets dominate, the variance is itself uncertain, and Student's t has fewer degrees of freedom."""
    from scipy.special import stdtrit

    squares = (influences[1] - influences[0]) ** 2
    if not squares.any():
        return math.nan
    freedom = min(3 * squares.sum() ** 2 / (squares**2).sum(), np.count_nonzero(squares) - 1)
    spent = FALSE_CALLS * EARLY_LOOKS / ((look + EARLY_LOOKS - 1) * (look + EARLY_LOOKS))
    return float(stdtrit(freedom, 1 - spent / 2) * math.sqrt(squares.sum()))


def measure_skew(
    version: int, logged: NDArray[np.float32], recomputed: NDArray[np.float32], windows: NDArray[np.int64] | None = None
) -> Skew:
    """Compare served scores with those of the logged features. Rows of one window were shown at about one time."""
    exact, rounding = logged.astype(np.float64), 1e-5
    for digits in (4, 3, 2):
        rounding = 0.51 * 10**-digits if np.abs(exact - exact.round(digits)).max() < 1e-7 else rounding
    allowed = rounding + SCORE_TOLERANCE * np.minimum(recomputed, 1 - recomputed)
    differs = np.abs(exact - recomputed) > allowed
    _, window, sizes = np.unique(
        np.zeros(len(logged)) if windows is None else windows, return_inverse=True, return_counts=True
    )
    return Skew(
        version=version,
        rows=len(logged),
        differing=int(np.count_nonzero(differs)),
        steady_share=float(np.quantile((np.bincount(window, differs) / sizes)[window], QUIET_SHARE)),
        logged_mean=exact.mean(),
        recomputed_mean=float(recomputed.mean(dtype=np.float64)),
    )
