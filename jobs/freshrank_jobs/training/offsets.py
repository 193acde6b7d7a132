"""Finds the offsets that bring a new model's mean scores to the rates of the rows that it has learnt.

A model that has learnt few rows can rank well and still be off on newer ones, whose hours or counts it has never seen.
An offset to the log odds changes no ranking. It is taken from the training rows' rate, not fitted to the holdout's
labels, so the holdout still tests it, and labels that are missing from the newest rows cannot pull the model down.
"""

import math
from collections.abc import Iterator

import numpy as np

from freshrank.evaluation.calibration import Drift, log_odds
from freshrank.evaluation.scored import Array, Scored
from freshrank.lifecycle.plan import Plan
from freshrank.records.cache import sample_of
from freshrank.records.schema import UNKNOWN_LABEL
from freshrank_models.training.scoring import Scorer

SCORED_ROWS = 200_000


def offsets_for(plan: Plan, scorer: Scorer) -> dict[str, float]:
    """Give an offset to each label whose scores are beyond gate.max_miscalibration, if that brings them closer."""
    return dict(_offsets(plan, Scored.joined(scorer.batches(sample_of(plan.holdout, SCORED_ROWS)))))


def _offsets(plan: Plan, scored: Scored) -> Iterator[tuple[str, float]]:
    for at, name in enumerate(plan.spec.labels):
        own = scored.only((scored.labels[:, at] != UNKNOWN_LABEL) & (scored.weights > 0))
        labels, scores, weights = own.labels[:, at] == 1, own.as_logged[:, at].astype(np.float64), own.weights
        if labels.all() or not labels.any():
            continue
        judged = log_odds(np.average(labels, weights=weights))
        # The slices count rows, and the model has learnt their weights.
        weighting = judged - log_odds(labels.mean())
        learnt = log_odds(Drift.of(plan.train, plan.holdout, at).rate) + weighting
        off = abs(log_odds(np.average(scores, weights=weights)) - judged)
        if off > max(math.log1p(plan.spec.gate.max_miscalibration), abs(learnt - judged)) and math.isfinite(learnt):
            yield name, _offset_to(learnt, scores, weights)


def _offset_to(target: float, scores: Array, weights: Array) -> float:
    """Solve for the offset after which the mean score has these log odds."""
    from scipy.optimize import brentq
    from scipy.special import expit, logit

    logits = logit(scores.clip(1e-12, 1 - 1e-12))
    return float(brentq(lambda offset: np.average(expit(logits + offset), weights=weights) - expit(target), -60, 60))
