"""Compares the scores that a version served with those that it gives the logged features."""

import numpy as np
from numpy.typing import NDArray

from freshrank.evaluation.live_quality import Skew

# A logged score differs if it is off by more than this share of the recomputed one, beyond its own rounding.
SCORE_TOLERANCE = 0.02
QUIET_SHARE = 0.25


def measure_skew(
    version: int, logged: NDArray[np.float32], recomputed: NDArray[np.float32], windows: NDArray[np.int64] | None = None
) -> Skew:
    """Rows that share one of the `windows` were shown at about the same time."""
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
