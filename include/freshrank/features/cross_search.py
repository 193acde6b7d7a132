"""Finds the pairs of categorical features whose combinations predict a label, beyond what each does alone.

A logistic regression on single ids is fitted to the older rows. A pair is useful if weights for its combinations,
fitted to what that leaves unexplained, clearly lower the loss on the newer rows.
"""

from collections.abc import Mapping
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from freshrank.features.keys import Keys, cross_keys

Floats = NDArray[np.floating]
Codes = NDArray[np.int64]

FITTED_SHARE, SWEEPS = 0.75, 4
# The precision of the prior on a weight, which keeps those of rare values small.
SINGLE_PRIOR, PAIR_PRIOR = 2.0, 5.0
# Combinations are hashed into so many buckets, which is far quicker than listing them.
BUCKETS = 1 << 20
# A pair must gain this many standard errors, and this share of the loss.
ERRORS, LEAST_SHARE = 3, 0.001
# A pair that has less of its gain left, once the better ones are in, only repeats them.
LEAST_LEFT = 0.2
MOST_COLUMNS = 40


def useful_pairs(keys: Mapping[str, Keys], labels: NDArray[np.bool_], most: int) -> list[list[str]]:
    """Given each column's keys, oldest row first, choose pairs one at a time, so that none repeats another's gain."""
    fit, names = _Fit(labels), list(keys)[:MOST_COLUMNS]
    fit.learn([np.unique(column, return_inverse=True)[1] for column in keys.values()], SINGLE_PRIOR)

    def combined(pair: tuple[str, str]) -> Codes:
        return cross_keys(pair, [keys[name] for name in pair]) & (BUCKETS - 1)

    def gain(pair: tuple[str, str]) -> float:
        return fit.clear_gain(combined(pair))

    gains = {pair: gain(pair) for pair in combinations(names, 2)}
    chosen = list[list[str]]()
    for pair in sorted(filter(gains.__getitem__, gains), key=gains.__getitem__, reverse=True):
        if len(chosen) < most and gain(pair) > LEAST_LEFT * gains[pair]:
            fit.learn([combined(pair)], PAIR_PRIOR)
            chosen.append(list(pair))
    return chosen


class _Fit:
    def __init__(self, labels: NDArray[np.bool_]) -> None:
        self._labels, self._cut = labels, int(FITTED_SHARE * len(labels))
        rate = (labels.sum() + 0.5) / (len(labels) + 1)
        self._logits, self._buckets = np.zeros(len(labels)), np.zeros(BUCKETS, np.complex64)
        self._add(np.full(len(labels), np.log(rate / (1 - rate))))

    def learn(self, columns: list[Codes], prior: float) -> None:
        """Fit a weight for each code of each column, on top of all that has been learnt."""
        weights = [np.zeros(codes.max() + 1) for codes in columns]
        for _ in range(SWEEPS):
            for codes, of_column in zip(columns, weights, strict=True):
                slope, curvature = self._sums(codes, np.arange(len(of_column)))
                of_column += (step := _step(slope - prior * of_column, curvature, prior))
                self._add(step[codes])

    def _add(self, effect: Floats) -> None:
        self._logits += effect
        chances = 1 / (1 + np.exp(-self._logits[: self._cut]))
        # As the parts of a complex number, the slope and the curvature are summed in one step.
        self._derivatives = (self._labels[: self._cut] - chances + 1j * chances * (1 - chances)).astype(np.complex64)
        self._newer = self._logits[self._cut :].astype(np.float32)
        self._losses = self._newer_losses(self._newer)

    def _sums(self, codes: Codes, wanted: Codes) -> tuple[Floats, Floats]:
        """Return the slope and the curvature of the older rows' loss, for each of the wanted codes."""
        np.add.at(self._buckets, codes[: self._cut], self._derivatives)
        sums, self._buckets[:] = self._buckets.take(wanted), 0
        return sums.real, sums.imag

    def clear_gain(self, codes: Codes) -> float:
        """Return by how much weights for these codes lower the newer rows' mean loss, or 0 if slightly or in doubt."""
        slope, curvature = self._sums(codes, codes[self._cut :])
        gains = self._losses - self._newer_losses(self._newer + _step(slope, curvature, PAIR_PRIOR))
        least = max(ERRORS * gains.std() / np.sqrt(len(gains)), LEAST_SHARE * self._losses.mean())
        return float(gains.mean()) if gains.mean() > least else 0

    def _newer_losses(self, logits: Floats) -> Floats:
        return np.asarray(
            np.maximum(logits, 0) - logits * self._labels[self._cut :] + np.log1p(np.exp(-np.abs(logits)))
        )


def _step(slope: Floats, curvature: Floats, prior: float) -> Floats:
    """Return Newton's step, bounded, since it overshoots where a label is rare."""
    return np.clip(slope / (curvature + prior), -1.5, 1.5)
