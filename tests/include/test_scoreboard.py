import math
import subprocess
import sys
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics as reference

from freshrank.evaluation.results import Evaluation, measure
from freshrank.evaluation.scoreboard import AucInMemory, scoreboard
from freshrank.evaluation.scoreboard import auc as auc_in_memory
from freshrank.evaluation.scored import Scored
from freshrank.labels import UNKNOWN_LABEL
from freshrank.labels.metrics import METRICS, Metric
from freshrank.records.schema import ANONYMOUS
from tests.threaded_workers import together


def auc(labels, scores, weights=None):
    """Return the scoreboard's AUC, which the one in memory must equal."""
    with scoreboard() as board:
        board.add("", [Scored.of(labels, scores, weights)])
        value = board.measure(0)[""][0].auc
    assert auc_in_memory(labels, scores, weights) == pytest.approx(value, abs=1e-9, nan_ok=True)
    return value


@settings(max_examples=25)
@given(st.integers(0, 10_000), st.integers(2, 400), st.sampled_from([3, 50, 10**9]))
def test_auc_is_exact_for_tiny_scores_with_ties_and_weights_in_any_order(seed, rows, distinct):
    rng = np.random.default_rng(seed)
    scores = rng.integers(0, distinct, rows) / distinct * 0.004
    labels = np.concatenate([[0, 1], rng.random(rows - 2) < scores[2:] * 200])
    weights, order = rng.uniform(0.1, 5, rows), rng.permutation(rows)
    expected = reference.roc_auc_score(labels, scores, sample_weight=weights)
    assert auc(labels[order], scores[order], weights[order]) == pytest.approx(expected, abs=1e-9)


def test_constant_scores_give_exactly_a_half():
    assert auc(np.array([0, 1, 0, 0, 1, 0, 0]), np.full(7, 0.001)) == 0.5


@pytest.mark.parametrize(
    ("labels", "scores", "weights"),
    [
        ([1, 1], [0.1, 0.2], [1, 1]),
        ([0, 0], [0.1, 0.2], [1, 1]),
        ([0, 1], [0.1, math.nan], [1, 1]),
        ([0, 1], [0, 1.0], [0, 0]),
    ],
)
def test_one_class_a_nan_score_or_no_weight_gives_no_auc(labels, scores, weights):
    assert math.isnan(auc(*map(np.array, (labels, scores, weights))))


def by_counting_pairs(labels, scores, weights, users):
    total = mass = 0
    for user in set(users) - {ANONYMOUS}:
        own = np.flatnonzero(users == user)
        pairs = [(a, b) for a in own if labels[a] for b in own if not labels[b]]
        if possible := sum(weights[a] * weights[b] for a, b in pairs):
            won = sum(weights[a] * weights[b] * (np.sign(scores[a] - scores[b]) + 1) / 2 for a, b in pairs)
            total, mass = total + weights[own].sum() * won / possible, mass + weights[own].sum()
    return total / mass


def test_every_metric_of_every_label_and_segment_matches_its_reference():
    rng, rows = np.random.default_rng(0), 1500
    scores = (rng.integers(1, 40, (rows, 2)) / 64).astype(np.float32)
    labels, weights = rng.random((rows, 2)) < scores * 0.8, rng.choice([0, 0.5, 1, 3], rows)
    users, segments = rng.choice([ANONYMOUS, *range(40)], rows), rng.integers(7, 11, (rows, 1))
    scored = Scored.of(labels, scores, weights)._replace(groups=users, segments=segments)
    with scoreboard(segment_keys=[[8, 7]]) as board:
        board.add("candidate", (Scored(*(c[at : at + 400] for c in scored)) for at in range(0, rows, 400)))
        found = measure(board, ["a", "b"], {"os": ["eight", "seven"]}, {})
    assert [segment.value for segment in found.segments] == ["eight", "seven", None]
    masks = [segments[:, 0] > 0, segments[:, 0] == 8, segments[:, 0] == 7, segments[:, 0] > 8]
    for results, mask in zip([found.results, *(s.results for s in found.segments)], masks, strict=True):
        for at, label in enumerate("ab"):
            y, s, w, ours = labels[mask, at], scores[mask, at].astype(float), weights[mask], results[label]["candidate"]
            loss, rate = reference.log_loss(y, s, sample_weight=w), np.average(y, weights=w)
            expected = {
                "rows": len(y),
                "positives": y.sum(),
                "auc": reference.roc_auc_score(y, s, sample_weight=w),
                "user_auc": by_counting_pairs(y, s, w, users[mask]),
                "log_loss": loss,
                "normalised_entropy": loss / reference.log_loss(y, np.full(len(y), rate), sample_weight=w),
                "calibration": np.average(s, weights=w) / rate,
            }
            assert {name: ours[name] if name in METRICS else getattr(ours, name) for name in expected} == pytest.approx(
                expected, abs=1e-9
            )
    sums = np.sum([[entry.positive, entry.negative, entry.predicted] for entry in found.bins["candidate"]], 0)
    assert sums == pytest.approx([weights @ labels[:, 0], weights @ ~labels[:, 0], weights @ scores[:, 0]])


@pytest.mark.parametrize(("spread_of_weights", "rows_a_user"), [(0, 1), (0.7, 1), (0, 10)])
def test_standard_errors_match_the_spread_over_fresh_samples(spread_of_weights, rows_a_user):
    rng, shape = np.random.default_rng(0), (120, 800)

    def by_user():
        return rng.normal(size=(shape[0], shape[1] // rows_a_user)).repeat(rows_a_user, 1)

    labels, weights = by_user() + 0.5 * rng.normal(size=shape) > 0.9, rng.lognormal(0, spread_of_weights, shape)
    shared = labels + by_user()
    models = {name: 1 / (1 + np.exp(1 - shared - 0.3 * by_user())) for name in ("ours", "theirs")}
    users, samples = np.arange(labels.size) // rows_a_user, np.arange(shape[0]).repeat(shape[1])[:, None]
    # Each sample is a segment.
    with scoreboard(segment_keys=[range(shape[0])]) as board:
        for name, scores in models.items():
            scored = Scored.of(labels.ravel(), scores.ravel(), weights.ravel())
            board.add(name, [scored._replace(units=users, segments=samples)])
        found = board.measure(0, 0)["theirs"].values()
    ours, theirs = (
        np.array(
            [reference.roc_auc_score(y, s, sample_weight=w) for y, s, w in zip(labels, scores, weights, strict=True)]
        )
        for scores in models.values()
    )
    spreads = [theirs.std(), (theirs - ours).std(), np.average(models["theirs"] - labels, 1, weights).std()]
    errors = np.mean([[s.auc_error, s.gap_error, s.mean_error] for s in found], 0)
    assert errors == pytest.approx(spreads, rel=0.2)


@pytest.mark.parametrize("distinct", [4, 10**9])
def test_the_metrics_within_requests_match_their_references(distinct):
    rng = np.random.default_rng(0)
    scores, requests = rng.integers(0, distinct, 600) / distinct, rng.integers(0, 90, 600)
    labels = rng.random(600) < 0.1 + 0.3 * scores
    with scoreboard() as board:
        board.add("", [Scored.of(labels, scores)._replace(requests=requests)])
        found = board.measure(0)[""][0]
    lists = [(labels[requests == own], scores[requests == own]) for own in set(requests) - {ANONYMOUS}]
    lists = [(y, s) for y, s in lists if 0 < y.sum() < len(y)]

    def first_place(y, s):
        """The mean, over every order of the rows that tie with the best positive."""
        tied = s == s[y].max()
        return (s > s[y].max()).sum() + np.mean(
            [min(own) + 1 for own in combinations(range(tied.sum()), y[tied].sum())]
        )

    assert found["request_auc"] == pytest.approx(np.mean([reference.roc_auc_score(y, s) for y, s in lists]))
    assert found["ndcg"] == pytest.approx(np.mean([reference.ndcg_score([y], [s]) for y, s in lists]))
    assert found["mrr"] == pytest.approx(np.mean([1 / first_place(y, s) for y, s in lists]))


def test_the_error_of_a_gap_in_ndcg_is_that_of_a_paired_mean():
    rng = np.random.default_rng(0)
    labels, models = np.tile([1, 0, 0, 0], 400), rng.random((2, 1600))
    with scoreboard() as board:
        for at, scores in enumerate(models):
            board.add(str(at), [Scored.of(labels, scores)._replace(requests=1 + np.arange(1600) // 4)])
        found = board.measure(0)["1"][0]
    places = (models.reshape(2, 400, 4) >= models[:, ::4, None]).sum(2)
    gaps = np.diff(1 / np.log2(places + 1), axis=0)
    assert found.error_of_gap("ndcg") == pytest.approx(gaps.std(ddof=1) / 20, rel=0.01)


def measured(scored):
    with scoreboard(segment_keys=[[0, 1]]) as board:
        board.add("candidate", [scored])
        return measure(board, ["a", "b"], {"os": ["zero", "one"]}, {})


def test_a_row_whose_label_is_unknown_counts_in_no_metric_of_that_label():
    rng = np.random.default_rng(0)
    scores, keys = rng.random((900, 2), np.float32), rng.integers(1, 60, 900)
    whole = Scored.of(rng.random((900, 2)) < scores, scores)
    whole = whole._replace(units=keys, groups=keys, requests=keys, segments=keys[:, None] % 2)
    is_known = (keys % 2 == 0) & (rng.random(900) < 0.8)
    masked = measured(whole._replace(labels=np.where(np.c_[is_known, np.ones(900)], whole.labels, UNKNOWN_LABEL)))
    for label, reference_rows in (("a", whole.only(is_known)), ("b", whole)):
        ours, expected = (each.results[label]["candidate"] for each in (masked, measured(reference_rows)))
        assert ours.model_dump(exclude={"gap_errors"}) == pytest.approx(expected.model_dump(exclude={"gap_errors"}))
    assert [segment.results["a"]["candidate"].rows for segment in masked.segments] == [is_known.sum(), 0]


def test_a_main_label_that_is_never_known_stays_the_main_one():
    labels = np.c_[np.full(50, UNKNOWN_LABEL), np.arange(50) % 2]
    found = measured(Scored.of(labels, np.full((50, 2), 0.5))._replace(segments=np.zeros((50, 1), int)))
    assert found.main["candidate"].rows == 0


def test_scores_from_other_records_are_matched_by_the_rows_ids():
    rng = np.random.default_rng(0)
    labels, ours, theirs = rng.random(400) < 0.4, rng.random(400), rng.random(400)
    kept = rng.permutation(400)[:300]
    with scoreboard() as board:
        board.add("ours", [Scored.of(np.c_[labels, ~labels], np.c_[ours, ours])])
        other = Scored.of(np.zeros((400, 2)), np.c_[ours, theirs])
        assert not board.add_matched("theirs", [other.only(kept[:199])], [1, None])
        assert board.add_matched("theirs", [other.only(kept)], [1, None])
        main, second = board.measure(0), board.measure(1)
    for name, scores in (("ours", ours), ("theirs", theirs)):
        assert main[name][0].auc == pytest.approx(reference.roc_auc_score(labels[kept], scores[kept]))
    assert math.isnan(second["theirs"][0].auc)


def test_a_metric_that_is_added_to_the_registry_is_measured_and_stored_and_is_nan_in_older_documents(monkeypatch):
    def stored():
        with scoreboard() as board:
            board.add("candidate", [Scored.of(np.array([0, 1]), np.array([0.5, 0.75]))])
            return measure(board, ["click"], {}, {}).model_dump_json()

    older = stored()
    monkeypatch.setitem(METRICS, "brier", Metric("Brier", mean="(y - s) ** 2"))
    assert Evaluation.parse(stored(), "").main["candidate"]["brier"] == (0.25 + 0.0625) / 2
    assert math.isnan(Evaluation.parse(older, "").main["candidate"]["brier"])


def users_and_requests(rows, noise):
    """The labels, users, requests and segments are the same whatever the noise of the scores."""
    rng = np.random.default_rng(0)
    users = rng.integers(1, rows // 20, rows)
    logits = rng.normal(-1, 1, rows) + rng.normal(0, 0.5, rows)[users]
    labels, weights = rng.random(rows) < 1 / (1 + np.exp(-logits)), rng.uniform(0.5, 2, rows).astype(np.float32)
    scores = 1 / (1 + np.exp(-logits - np.random.default_rng(1).normal(0, noise, rows)))
    keys = {"units": users, "groups": users, "requests": 4 * (users // 2) + rng.integers(1, 5, rows)}
    return Scored.of(labels, scores.astype(np.float32), weights)._replace(
        segments=rng.integers(0, 3, (rows, 1)), **keys
    )


def figures(rows, workers=None):
    with scoreboard(segment_keys=[[0, 1]], workers=workers) as board:
        for model, noise in (("candidate", 0.5), ("baseline", 1)):
            scored = users_and_requests(rows, noise)
            board.add(model, [scored.only(scored.requests % workers.size == workers.rank) if workers else scored])
        evaluation = measure(board, ["y"], {"column": ["a", "b"]}, {})
    return pd.json_normalize(
        [evaluation.model_dump()["results"], *(s.model_dump()["results"] for s in evaluation.segments)]
    )


@pytest.mark.parametrize("exact_rows", [10**6, 0])
def test_workers_that_each_hold_some_requests_measure_what_one_does(monkeypatch, exact_rows):
    monkeypatch.setattr("freshrank.evaluation.scoreboard.MOST_EXACT_ROWS", exact_rows)
    expected = figures(3000)
    assert expected.notna().all(axis=None)
    for found in together(3, lambda workers: figures(3000, workers)):
        pd.testing.assert_frame_equal(found, expected, rtol=1e-7)


def test_the_coarser_sums_of_a_large_holdout_keep_its_metrics_and_their_errors(monkeypatch):
    exact = figures(40_000)
    monkeypatch.setattr("freshrank.evaluation.scoreboard.MOST_EXACT_ROWS", 0)
    monkeypatch.setattr("freshrank.evaluation.scoreboard.POOLS", 1024)
    coarse = figures(40_000)
    errors, units = (exact.filter(like=name).columns for name in ("error", "units"))
    assert (coarse[units] < exact[units]).all(axis=None)
    pd.testing.assert_frame_equal(coarse[errors], exact[errors], rtol=0.08)
    pd.testing.assert_frame_equal(
        *(found.drop(columns=[*errors, *units]) for found in (coarse, exact)), rtol=0, atol=3e-6
    )


def test_a_score_that_is_not_a_number_on_one_worker_leaves_none_with_an_auc(monkeypatch):
    monkeypatch.setattr("freshrank.evaluation.scoreboard.MOST_EXACT_ROWS", 0)

    def measured(workers):
        with scoreboard(workers=workers) as board:
            board.add("", [Scored.of(np.array([0, 1, 1]), np.array([0, 1, math.nan if workers.rank else 0.5]))])
            return board.measure(0)[""][0].auc

    assert np.isnan(together(2, measured)).all()


def test_with_few_groups_rows_are_taken_to_be_independent():
    rng = np.random.default_rng(0)
    rows = Scored.of(rng.random(500) < 0.3, rng.random(500))
    with scoreboard() as board, scoreboard() as grouped:
        board.add("", [rows])
        grouped.add("", [rows._replace(units=np.arange(500) % 3 + 1)])
        assert grouped.measure(0)[""][0].auc_error == pytest.approx(board.measure(0)[""][0].auc_error)


LARGE = """
import re, sys
import numpy as np
from freshrank.evaluation import scoreboard
from freshrank.evaluation.scored import Scored

def batches(rng):
    for _ in range(int(sys.argv[1]) // 100_000):
        scores = rng.random(100_000, np.float32)
        yield Scored.of(rng.random(100_000) < scores, scores)

scoreboard.MEMORY_BYTES = 200 << 20
with scoreboard.scoreboard() as board:
    board.add("", batches(np.random.default_rng(0)))
    # Not `getrusage`, whose peak starts at the parent's.
    print(board.measure(0)[""][0].auc, re.search("VmHWM:(.*)kB", open("/proc/self/status").read())[1])
"""


@pytest.mark.quality
def test_memory_does_not_follow_the_rows():
    (_, few), (found, many) = (
        map(float, subprocess.check_output([sys.executable, "-c", LARGE, str(rows)]).split())
        for rows in (2 * 10**6, 8 * 10**6)
    )
    print(f"{few / 1e3:.0f} MB, and {many / 1e3:.0f} MB for four times the rows")
    assert found == pytest.approx(5 / 6, abs=0.001)
    assert many < 1.3 * few


@pytest.mark.parametrize("users", [0, 3, 40])
def test_the_auc_in_memory_and_its_errors_are_the_scoreboards(users):
    rng = np.random.default_rng(users)
    labels, (scores, others) = rng.choice([0, 1, UNKNOWN_LABEL], 600), rng.random((2, 600)).round(1).astype(np.float32)
    scored = Scored.of(labels, scores + (labels == 1) / 4, rng.integers(0, 4, 600).astype(np.float32))
    scored = scored._replace(units=1000 * rng.integers(int(users == 3), users + 1, 600))  # Zero is nobody.
    with scoreboard() as board:
        board.add("first", [scored])
        board.add("second", [scored._replace(scores=others[:, None])])
        first, second = (parts[0] for parts in board.measure(0).values())
    in_memory = AucInMemory(scored)
    (value, influences), (_, other_influences) = map(in_memory.measure, (scored.scores[:, 0], others))
    assert value == pytest.approx(first.auc)
    assert in_memory.error(influences) == pytest.approx(first.auc_error)
    assert in_memory.error(influences - other_influences) == pytest.approx(second.gap_error)
