import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from benchmarks import compare_rates
from benchmarks.gate_rates import models
from freshrank.evaluation.comparison import compare
from freshrank.evaluation.scored import Scored

DAYS = ["2026-03-01", "2026-03-02", "2026-03-03"]


def over_days(rows, *aucs_by_day):
    """For each variant, a function that gives its scores."""
    rng = np.random.default_rng(0)
    days = [
        [each._replace(ids=each.ids + day * rows, segments=np.full((rows, 1), day)) for each in models(rng, rows, aucs)]
        for day, aucs in enumerate(aucs_by_day)
    ]
    return [lambda own=own: own for own in zip(*days, strict=True)]


def test_the_gain_is_that_within_days_however_the_days_scores_differ():
    first, second = over_days(5000, *[(0.7, 0.73)] * 3)
    shifted = [day._replace(scores=day.scores / 10**at) for at, day in enumerate(second())]
    pooled = [roc_auc_score(*Scored.joined(each)[:2]) for each in (first(), shifted)]
    assert pooled[1] < pooled[0]
    found = compare({"first": first, "second": lambda: shifted}, DAYS, "auc")
    gains = [roc_auc_score(*b[:2]) - roc_auc_score(*a[:2]) for a, b in zip(first(), shifted, strict=True)]
    assert [day.gain for day in found.variants[1].days] == pytest.approx(gains)
    assert found.variants[1].gain == pytest.approx(np.mean(gains))
    assert found.winner == "second"


def test_one_lucky_day_makes_no_winner():
    first, second = over_days(20_000, (0.7, 0.74), (0.7, 0.695), (0.7, 0.695))
    found = compare({"first": first, "second": second}, DAYS, "auc")
    assert found.variants[1].gain > 0.005
    assert found.winner is None
    assert found.verdict == "No winner: second is neither clearly better nor clearly worse than first."


def test_the_first_wins_only_if_all_others_lose_and_a_variant_without_scores_says_why():
    first, worse, equal = over_days(5000, *[(0.75, 0.7, 0.75)] * 3)
    assert compare({"first": first, "worse": worse, "equal": equal}, DAYS, "auc").winner is None
    found = compare({"first": first, "worse": worse, "broken": "It was refused."}, DAYS, "auc")
    assert found.winner == "first"
    assert found.variants[2].problem == "It was refused."
    alone = compare({"first": first, "broken": "It was refused."}, DAYS, "auc")
    assert alone.verdict == "No winner: nothing could be compared with first."


@pytest.mark.faults
def test_equal_variants_seldom_have_a_winner_and_a_true_gain_is_found():
    """A few of the simulations behind the rates in the manual."""
    assert compare_rates.winners(0, 20_000, 40).count(None) >= 36
    assert compare_rates.winners(0.005, 200_000, 10).count("second") >= 8
