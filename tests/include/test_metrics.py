import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as reference

from freshrank.metrics import auc, auc_difference_error, log_loss


@given(st.integers(0, 10_000), st.integers(2, 400), st.sampled_from([3, 50, 10**9]))
def test_auc_is_exact_for_tiny_scores_with_ties_and_weights_in_any_order(seed, rows, distinct):
    rng = np.random.default_rng(seed)
    scores = rng.integers(0, distinct, rows) / distinct * 0.004
    labels = np.concatenate([[0, 1], rng.random(rows - 2) < scores[2:] * 200])
    weights, order = rng.uniform(0.1, 5, rows), rng.permutation(rows)
    assert auc(labels[order], scores[order]) == pytest.approx(reference.roc_auc_score(labels, scores), abs=1e-9)
    expected = reference.roc_auc_score(labels, scores, sample_weight=weights)
    assert auc(labels[order], scores[order], weights[order]) == pytest.approx(expected, abs=1e-9)


def test_constant_scores_give_exactly_a_half():
    assert auc(np.array([0, 1, 0, 0, 1, 0, 0]), np.full(7, 0.001)) == 0.5


@pytest.mark.parametrize(("labels", "scores"), [([1, 1], [0.1, 0.2]), ([0, 0], [0.1, 0.2]), ([0, 1], [0.1, math.nan])])
def test_one_class_or_a_nan_score_gives_no_auc(labels, scores):
    assert math.isnan(auc(np.array(labels), np.array(scores)))


def test_log_loss_matches_scikit_learn():
    labels, scores = np.array([0, 1, 1, 0]), np.array([0.1, 0.8, 0.3, 0.6])
    assert log_loss(labels, scores) == pytest.approx(reference.log_loss(labels, scores))


@pytest.mark.parametrize("spread_of_weights", [0, 0.7])
def test_the_standard_error_matches_the_spread_over_fresh_samples(spread_of_weights):
    rng = np.random.default_rng(0)

    def sample():
        labels = rng.random(800) < 0.2
        shared = labels + rng.normal(size=800)
        return labels, *(shared + rng.normal(0, 0.3, (2, 800))), rng.lognormal(0, spread_of_weights, 800)

    samples = [sample() for _ in range(400)]
    spread = np.std(
        [np.subtract(*(reference.roc_auc_score(y, s, sample_weight=w) for s in both)) for y, *both, w in samples]
    )
    assert np.mean([auc_difference_error(*drawn) for drawn in samples]) == pytest.approx(spread, rel=0.1)
