from math import nan

import numpy as np
import pytest
from pydantic import ValidationError

from benchmarks import gate_rates
from freshrank.evaluation.gate import REFUSALS, judge
from freshrank.evaluation.results import OBSTACLES, BaselineInfo, Drift, Evaluation, Explanation, Segment, Worth
from freshrank.labels.metrics import METRICS, Scores
from tests.builders import make_spec

USUAL = {
    "rows": 1000,
    "positives": 100,
    "units": 99,
    "rate": 0.1,
    "mean_score": 0.1,
    "mean_error": 0.001,
    "log_loss": 0.3,
}


def model(auc, gap_error=0.0005, **figures):
    return Scores(**USUAL | {"auc": auc, "auc_error": 0.01, "user_auc": nan, "gap_error": gap_error} | figures)


def evaluation(candidate, segments=(), like=None, **others):
    """An opponent that is text was not compared, for that reason."""
    scored = {role: scores for role, scores in others.items() if isinstance(scores, Scores)}
    return Evaluation(
        baselines={
            role: BaselineInfo(
                version=7 if role == "baseline" else 3, own_auc=0.8, not_compared=None if role in scored else why
            )
            for role, why in others.items()
        },
        results={"click": {"candidate": candidate} | scored} | ({"like": {"candidate": like}} if like else {}),
        segments=[
            Segment(column="os", value=f"os{at}", results={"click": {"candidate": ours, "baseline": theirs}})
            for at, (ours, theirs) in enumerate(segments)
        ],
    )


GOOD = model(0.7)


@pytest.mark.parametrize(
    ("given", "check", "outcome", "says"),
    [
        (evaluation(GOOD), "baseline", "skipped", "no earlier model"),
        (evaluation(model(0.6, positives=50)), "floor", "passed", "meets the floor"),
        (evaluation(model(0.599)), "floor", "failed", "short of the floor of 0.6"),
        (evaluation(model(nan)), "floor", "failed", "AUC nan"),
        (evaluation(model(0.9, positives=49)), "holdout", "failed", "too few positives"),
        (evaluation(model(0.9, positives=951)), "holdout", "failed", "too few negatives"),
        (evaluation(model(0.7, log_loss=nan)), "finite", "failed", "not numbers"),
        (evaluation(model(0.62, auc_error=0.07)), "chance", "failed", "not clearly better than chance"),
        (evaluation(model(0.7, auc_error=nan)), "chance", "failed", "nan"),
        (evaluation(model(0.51), baseline=model(0.5)), "labels", "failed", "had 0.8000 on its own"),
        (evaluation(GOOD, baseline=model(0.5)), "labels", "passed", "can be predicted"),
        (evaluation(model(0.7, mean_score=0.12)), "calibration", "passed", "0.12 on average"),
        (evaluation(model(0.7, mean_score=0.13)), "calibration", "failed", "0.13 on average, where its rate is 0.1"),
        (evaluation(model(0.7, mean_score=0.07)), "calibration", "failed", "miscalibrated"),
        (evaluation(model(0.7, mean_score=0.13, mean_error=0.01)), "calibration", "passed", "0.13"),
        (evaluation(model(0.7, rate=0.9, mean_score=0.96)), "calibration", "failed", "0.96"),
        (
            evaluation(model(0.7, mean_score=0.13), baseline=model(0.7, mean_score=0.127)),
            "calibration",
            "passed",
            "0.13",
        ),
        (evaluation(GOOD, like=model(0.7, mean_score=0.2)), "calibration", "failed", "like is 0.2"),
        (evaluation(GOOD, like=model(0.7, mean_score=0.2, positives=3)), "calibration", "passed", "click is 0.1"),
        (evaluation(GOOD, baseline=model(0.69)), "baseline", "passed", "+0.0100 ± 0.0010 against version 7"),
        (evaluation(GOOD, baseline=model(0.7015)), "baseline", "passed", "-0.0015"),
        (evaluation(GOOD, baseline=model(0.703)), "baseline", "failed", "a drop of 0.0020 is the most"),
        (evaluation(GOOD, baseline=model(0.707, 0.004)), "baseline", "inconclusive", "A drop of up to 0.0080 passes."),
        (evaluation(GOOD, baseline=model(0.709, 0.004)), "baseline", "failed", "a drop of 0.0080 is the most"),
        (evaluation(GOOD, baseline=model(nan)), "baseline", "failed", "nan"),
        (evaluation(GOOD, baseline=model(0.6, nan)), "baseline", "failed", "version 7"),
        (
            evaluation(GOOD, baseline="other_inputs"),
            "baseline",
            "skipped",
            "labels or network code, so it was not compared",
        ),
        (
            evaluation(GOOD, baseline=GOOD, best_baseline=model(0.703)),
            "best_baseline",
            "failed",
            "older champion, version 3",
        ),
        (evaluation(GOOD, [(GOOD, GOOD), (GOOD, model(0.71))], baseline=GOOD), "segments", "failed", "os is 'os1'"),
        (evaluation(GOOD, [(GOOD, model(0.71, 0.005))], baseline=GOOD), "segments", "passed", "None of 1"),
        (evaluation(GOOD, [(GOOD, model(0.9, units=3))], baseline=GOOD), "segments", "skipped", "enough positives"),
        (evaluation(GOOD, [(model(0.5, positives=9), GOOD)], baseline=GOOD), "segments", "skipped", "enough positives"),
    ],
)
def test_verdicts(tmp_path, given, check, outcome, says):
    given.write(tmp_path / "stored")
    verdict = judge(Evaluation.read(tmp_path / "stored"), make_spec(gate={"min_auc": 0.6}))
    (found,) = (entry for entry in verdict.checks if entry.name == check)
    assert (found.outcome, verdict.passed, len(verdict.checks)) == (outcome, outcome != "failed", 10)
    assert says in (found.detail if verdict.passed else verdict.reason)


def jumped(auc, live_auc, **worths):
    features = [Worth(name=name, auc_drop=drop, low=drop, high=drop) for name, drop in worths.items()]
    explanation = Explanation(rows=1000, auc=auc, features=features, worst_slices=[])
    return evaluation(model(auc), baseline=model(live_auc)).model_copy(update={"explanation": explanation})


@pytest.mark.parametrize(
    ("given", "trusted", "outcome", "says"),
    [
        (jumped(0.95, 0.8, price=0.3, item=0.02), [], "failed", "jumped by 0.1500, to 0.9500, and shuffling 'price'"),
        (jumped(0.95, 0.8, price=0.3, item=0.02), ["price"], "passed", "trusted"),
        (jumped(0.95, 0.8, price=0.3, item=0.02), ["item"], "failed", "shuffling 'price'"),
        (jumped(0.95, 0.8, seen=0.3, price=0.02), [], "passed", "computed from earlier rows"),
        (jumped(0.88, 0.8, price=0.3), [], "passed", "not jumped"),
        (jumped(0.82, 0.55, price=0.3), [], "passed", "not jumped"),  # The live model had 0.8 before it aged.
        (evaluation(model(0.95), baseline="other_inputs"), [], "failed", "no feature explains it"),
        (evaluation(model(0.99)), [], "skipped", "No earlier model"),
    ],
)
def test_an_implausible_jump_stops_a_model_and_names_the_feature(given, trusted, outcome, says):
    features = {"categorical": ["item"], "numeric": ["price"], "counters": {"seen": {"by": "item"}}}
    spec = make_spec(logs={"path": "/logs", "time": "at"}, features=features, gate={"trusted": trusted})
    (found,) = (check for check in judge(given, spec).checks if check.name == "leak")
    assert found.outcome == outcome
    assert says in found.detail


@pytest.mark.parametrize("metric", ["request_auc", "ndcg", "mrr"])
def test_the_spec_sets_the_metric_by_which_models_are_compared(metric):
    def ranking(auc, within):
        return model(auc, gap_errors={metric: 0.001}, **{metric: within})

    spec = make_spec(request="page", gate={"metric": metric})
    assert judge(evaluation(ranking(0.7, 0.62), baseline=ranking(0.75, 0.6)), spec).passed
    refusal = judge(evaluation(ranking(0.75, 0.6), baseline=ranking(0.7, 0.62)), spec)
    assert f"{METRICS[metric].heading} is -0.0200 ± 0.0020" in refusal.reason
    assert "needs requests that have both classes" in judge(evaluation(GOOD, baseline=GOOD), spec).reason
    with pytest.raises(ValidationError, match="name their column in `request`"):
        make_spec(gate={"metric": metric})


def test_a_first_model_is_not_refused_for_the_habits_of_a_few_heavy_users(tmp_path):
    def refusals(find):
        rng = np.random.default_rng(0)
        return sum(not gate_rates.verdict_with_heavy_users(rng, tmp_path, [], find).passed for _ in range(20))

    assert refusals(find=False) >= 2
    assert refusals(find=True) == 0


def with_likes(ours, theirs, own=None, **more):
    """Both models are equally good on the main label. The live one had an AUC of 0.79 for likes."""
    live = BaselineInfo(version=7, own_auc=0.7, other_labels={"like": own or model(0.79)})
    results = {"click": {"candidate": GOOD, "baseline": GOOD}, "like": {"candidate": ours, "baseline": theirs}}
    return Evaluation(baselines={"baseline": live}, results=results, **more)


def rare(auc, positives, mean_score=0.005, **figures):
    return model(auc, positives=positives, rate=positives / 1000, mean_score=mean_score, **figures)


WORSE_ON_IOS = Segment(column="os", value="ios", results={"like": {"candidate": GOOD, "baseline": model(0.79)}})


@pytest.mark.parametrize(
    ("given", "failed", "says"),
    [
        (with_likes(model(0.79), model(0.79)), None, "It is not clearly worse for like."),
        (with_likes(GOOD, model(0.79)), "baseline", "For like, AUC is 0.7000 against version 7's 0.7900"),
        (with_likes(model(0.77), model(0.79, 0.009)), None, "not clearly worse"),
        (with_likes(model(0.79), model(0.79, nan)), "baseline", "For like"),
        (with_likes(model(0.5), model(0.51)), "labels", "0.5100 for like, and had 0.7900"),
        (with_likes(model(0.5), model(0.5), own=model(0.56)), None, "about as good"),
        (with_likes(rare(nan, 0), rare(nan, 0, 0.1)), "labels", "like is true in 0 of 1,000 rows, where version 7"),
        (with_likes(rare(0.4, 3), rare(0.9, 3)), None, "too rare in the holdout to compare: like."),
        (with_likes(rare(0.79, 9, 0.108), rare(0.79, 9, 0.009)), "calibration", "like is 0.108"),
        (with_likes(rare(0.79, 30, 0.0025), rare(0.79, 30, 0.03)), "calibration", "like is 0.0025"),
        (with_likes(model(0.79), model(nan, log_loss=nan)), None, "new, or too rare"),
        (with_likes(model(0.97), model(0.79)), "leak", "AUC for like has jumped"),
        (with_likes(model(0.79), model(0.79), segments=[WORSE_ON_IOS]), "segments", "os is 'ios', for like"),
    ],
)
def test_every_label_is_gated(given, failed, says):
    verdict = judge(given, make_spec())
    assert next((check.name for check in verdict.checks if not check.passed), None) == failed
    assert says in verdict.reason


def test_an_auc_from_a_day_that_is_being_unlearnt_does_not_condemn_the_labels():
    live = BaselineInfo(version=7, own_auc=0.99, vouches=False)
    given = evaluation(GOOD, baseline=GOOD).model_copy(update={"baselines": {"baseline": live}})
    assert judge(given, make_spec()).passed


@pytest.mark.parametrize("obstacle", OBSTACLES)
def test_a_candidate_that_was_not_compared_needs_approval(obstacle):
    live = BaselineInfo(version=7, recorded_auc=0.8, not_compared=obstacle)
    verdict = judge(
        Evaluation(baselines={"baseline": live}, results={"click": {"candidate": model(0.59)}}), make_spec()
    )
    assert verdict.needs_approval
    assert verdict.reason.startswith("The model needs approval, because it could not be compared with the live one.")
    assert "The candidate has an AUC of 0.5900, and version 7 had 0.8000 on its own holdout." in verdict.reason


@pytest.mark.parametrize(
    ("given", "needs_approval"),
    [
        (evaluation(GOOD), False),
        (evaluation(GOOD, baseline=GOOD, best_baseline="deleted"), False),
        (evaluation(model(0.5), baseline="deleted"), False),  # It is refused.
        (evaluation(GOOD, like=Scores.of()), True),
    ],
)
def test_only_doubt_needs_approval(given, needs_approval):
    assert judge(given, make_spec()).needs_approval is needs_approval


@pytest.mark.parametrize(
    ("mean_score", "drift", "baseline", "passes"),
    [
        (0.15, Drift(), {}, False),
        (0.15, Drift(spread=0.15), {}, True),
        (0.15, Drift(spread=0.15), {"baseline": GOOD}, True),
        (0.15, Drift(shift=0.4), {}, True),
        (0.15, Drift(shift=-0.4), {}, False),
        (0.15, Drift(shift=0.4), {"baseline": GOOD}, False),
        (0.3, Drift(shift=9, spread=9), {}, False),
        (0.1 / 12, Drift(shift=-9, spread=9), {}, False),
    ],
)
def test_calibration_allows_for_the_rates_movement_up_to_a_limit(mean_score, drift, baseline, passes):
    given = evaluation(model(0.7, mean_score=mean_score), **baseline).model_copy(update={"drifts": {"click": drift}})
    assert judge(given, make_spec()).passed is passes


@pytest.mark.parametrize(
    ("auc", "within", "error", "warns"),
    [(0.71, 0.55, 0.01, True), (0.71, 0.68, 0.01, False), (0.57, 0.5, 0.01, False), (0.71, 0.55, 0.1, False)],
)
def test_a_verdict_warns_of_a_high_auc_that_is_near_chance_within_requests(auc, within, error, warns):
    verdict = judge(evaluation(model(auc, request_auc=within, request_auc_error=error)), make_spec(request="page"))
    assert verdict.passed
    assert (f"only {within:.4f} within one request" in verdict.reason) is warns


def test_an_equal_candidate_with_three_labels_is_rarely_refused():
    assert gate_rates.refused_with_three_labels(rows=2000, simulations=200) <= 0.05


@pytest.mark.parametrize("fault", [{"drop": 0.09}, {"shuffled": True}], ids=str)
def test_a_candidate_whose_second_label_is_worse_or_broken_is_refused(fault):
    assert gate_rates.refused_with_three_labels(rows=5000, simulations=20, **fault) == 1


def test_a_sound_first_model_on_drifting_logs_is_rarely_refused():
    assert gate_rates.first_models_refused(rows=10_000, simulations=200) <= 0.05


@pytest.mark.parametrize("odds", [12, 1 / 12])
def test_no_drift_excuses_a_first_model_that_is_twelve_times_off(odds):
    assert gate_rates.first_models_refused(rows=10_000, simulations=200, odds=odds) == 1


def test_the_spec_sets_how_far_calibration_may_be_off():
    assert judge(evaluation(model(0.7, mean_score=0.13)), make_spec(gate={"max_miscalibration": 0.4})).passed


@pytest.mark.parametrize(
    ("others", "sets_the_bar"),
    [
        ({}, True),
        ({"baseline": model(0.69)}, True),
        ({"baseline": model(0.6995)}, False),
        ({"baseline": model(0.69), "best_baseline": model(0.7)}, False),
        ({"baseline": GOOD, "best_baseline": "deleted"}, True),
    ],
)
def test_the_best_baseline_stays_until_a_candidate_clearly_beats_it(others, sets_the_bar):
    assert judge(evaluation(GOOD, **others), make_spec()).sets_the_bar is sets_the_bar


@pytest.mark.faults
def test_equal_candidates_pass_worse_ones_do_not_and_small_drops_do_not_add_up():
    """A few of the simulations behind the rates in the manual."""
    assert gate_rates.refused(rows=5000, simulations=40) <= 0.1
    assert gate_rates.passed(drop=0.01, simulations=10) == 0
    assert gate_rates.lost_in_sixty_days(seed=0) <= 0.01


@pytest.mark.parametrize(
    ("baseline", "opening"),
    [
        (None, "The model meets the minimum standards, so it passes. AUC"),
        (model(0.69), "The model is clearly better than the live one, so it passes. AUC 0.7000"),
        (model(0.707, 0.004), "The model is about as good as the live one, so it passes for being fresher."),
        (model(0.7015), "The model is a little worse than the live one"),
        (model(0.72), "The model is refused, because it was not shown to be as good as the live one. AUC is -0.0200"),
    ],
)
def test_a_verdict_opens_with_a_plain_sentence(baseline, opening):
    verdict = judge(evaluation(GOOD, **{"baseline": baseline} if baseline else {}), make_spec())
    assert verdict.reason.startswith(opening)
    assert set(REFUSALS) == {check.name for check in verdict.checks}
