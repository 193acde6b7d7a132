"""Compares the scores that a version served with those that it gives the logged features."""

import numpy as np
from numpy.typing import NDArray

from freshrank.evaluation.live_quality import Skew

# A logged score differs if it is off by more than this share of the recomputed one, beyond its own rounding.
SCORE_TOLERANCE = 0.02


def measure_skew(version: int, logged: NDArray[np.float32], recomputed: NDArray[np.float32]) -> Skew:
    exact, rounding = logged.astype(np.float64), 1e-5
    for digits in (4, 3, 2):
        rounding = 0.51 * 10**-digits if np.abs(exact - exact.round(digits)).max() < 1e-7 else rounding
    allowed = rounding + SCORE_TOLERANCE * np.minimum(recomputed, 1 - recomputed)
    return Skew(
        version=version,
        rows=len(logged),
        differing=int(np.count_nonzero(np.abs(exact - recomputed) > allowed)),
        logged_mean=exact.mean(),
        recomputed_mean=float(recomputed.mean(dtype=np.float64)),
    )
