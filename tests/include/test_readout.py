"""The canary's readout on simulated clicks, and the rules by which live quality pages."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

from freshrank.evaluation.canary import measure_skew, read_out, sums_of
from freshrank.evaluation.live_quality import LiveQuality, Skew
from freshrank.labels import UNKNOWN_LABEL
from freshrank.labels.metrics import Scores
from freshrank.records.shards import SCORE, VERSION, ServedRows, served_columns
from tests.builders import make_spec


def canary(seed, lift=1.0, users=3000, rows=20_000, days=14, share=0.1, stay=False):
    """Return the first call. A few users are most of the traffic, and rates differ by user, day and hour.

    Each day's challenger starts at 03:00, after hours with twice the usual rate. With `stay`, its users never change.
    """
    rng = np.random.default_rng(seed)
    activity, liking, readout = rng.lognormal(0, 1.5, users), rng.lognormal(-2.7, 0.7, users), None
    chosen = rng.random(users) < share
    for _ in range(days):
        chosen = chosen if stay else rng.random(users) < share
        user, window = rng.choice(users, rows, p=activity / activity.sum()), rng.integers(0, 24, rows)
        is_challenger = chosen[user] & (window >= 3)
        chance = liking[user] * rng.lognormal(0, 0.2) * np.where(window < 3, 2, 1) * np.where(is_challenger, lift, 1)
        ones = np.ones(rows, np.float32)
        served = ServedRows(user, user + 1, window, 1 + is_challenger, ones, rng.random(rows) < chance, ones)
        readout = read_out(readout, sums_of([served], 1, [2]), 1, [2])
        if readout.call:
            return readout.call
    return None


@pytest.mark.faults
@pytest.mark.parametrize("options", [{}, {"stay": True}, {"users": 300, "rows": 5000, "share": 0.3}], ids=str)
def test_an_equal_challenger_is_rarely_called_though_it_is_looked_at_daily(options):
    calls = Counter(canary(seed, **options) for seed in range(200))
    print(calls)
    assert calls["better"] + calls["worse"] <= 0.07 * 200


@pytest.mark.parametrize(("lift", "call"), [(0.7, "worse"), (1.4, "better")])
def test_a_real_difference_is_found(lift, call):
    calls = Counter(canary(seed, lift, users=10_000) for seed in range(30))
    print(calls)
    assert calls[call] >= 27
    assert calls.keys() <= {call, None}


def test_only_windows_with_both_models_count_and_rows_without_a_user_a_version_or_a_label_do_not():
    rows = [(1, 0, 1, 1), (2, 0, 2, 0), (3, 0, 2, 1), (4, 0, 1, 1), (5, 1, 1, 0), (0, 0, 1, 0), (6, 0, 9, 0)]
    rows.append((7, 0, 2, UNKNOWN_LABEL))
    users, windows, versions, clicks = np.array(rows).T
    served = ServedRows(users, users, windows, versions, np.ones(8), clicks, np.ones(8))
    readout = read_out(None, sums_of([served], 1, [2]), 1, [2])
    assert (readout.rates, readout.gain, readout.call) == ((1, 0.5), -0.5, None)
    assert "too few users or clicks to tell" in readout.sentence


def day(auc=0.8, error=0.003, differing=0):
    figures = dict.fromkeys(("rate", "gap_error", "log_loss", "mean_score", "mean_error"), 0.1)
    scores = Scores(rows=1, positives=1, units=1, auc=auc, auc_error=error, **figures)
    skew = Skew(version=1, rows=1000, differing=differing, logged_mean=0.1, recomputed_mean=0.1)
    return LiveQuality(day="2026-03-10", revision="r", version=1, scores=scores, skews=[skew])


@pytest.mark.parametrize(
    ("earlier", "today", "monitoring", "pages"),
    [
        ([0.8] * 3, day(0.77), {}, True),
        ([0.8] * 3, day(0.79), {}, False),
        ([0.8] * 3, day(0.77, error=0.02), {}, False),
        ([0.8] * 3, day(0.77), {"max_auc_drop": 0.05}, False),
        ([0.77, 0.8, 0.83], day(0.76), {}, False),
        ([0.8] * 2, day(0.6), {}, False),
    ],
)
def test_a_fall_pages_if_it_is_large_and_beyond_the_noise(earlier, today, monitoring, pages):
    assert bool(today.judged([*map(day, earlier)], make_spec(monitoring=monitoring)).fall) == pages


JOINED = {"logs": {"path": "/{day}", "joins": [{"path": "/items", "key": "item"}]}}


@pytest.mark.parametrize(
    ("sections", "earlier", "differing", "pages"),
    [
        ({}, [], 60, True),
        ({}, [], 40, False),
        ({"monitoring": {"max_skew": 0.1}}, [], 60, False),
        (JOINED, [], 200, False),
        (JOINED, [], 300, True),
        (JOINED, [150] * 3, 200, False),
        (JOINED, [150] * 3, 300, True),
    ],
)
def test_skew_pages_above_a_limit_that_allows_for_snapshots(sections, earlier, differing, pages):
    before = [day(differing=each) for each in earlier]
    assert bool(day(differing=differing).judged(before, make_spec(**sections)).skew) == pages


@pytest.mark.parametrize(
    ("hours", "share_of_rows", "earlier", "pages"),
    [
        (range(1, 6), 1, [], False),  # The snapshot went live five hours before training expects it.
        (range(24), 0.12, [], True),  # One caller in eight sends another unit.
        (range(24), 0.12, [150] * 3, True),
        (range(24), 0.02, [], False),
    ],
)
def test_with_snapshots_skew_that_lasts_all_day_pages_at_the_plain_limit(hours, share_of_rows, earlier, pages):
    rng = np.random.default_rng(0)
    scores, windows = rng.uniform(0.05, 0.3, 20_000).astype(np.float32), rng.integers(0, 144, 20_000)
    is_off = np.isin(windows // 6, hours) & (rng.random(20_000) < share_of_rows)
    today = day().model_copy(update={"skews": [measure_skew(1, scores * (1 + is_off), scores, windows)]})
    assert bool(today.judged([day(differing=each) for each in earlier], make_spec(**JOINED)).skew) == pages


@pytest.mark.parametrize("digits", [2, 3, 4, 7])
def test_scores_that_were_logged_rounded_do_not_differ(digits):
    scores = np.random.default_rng(0).beta(1, 30, 1000).astype(np.float32)
    assert measure_skew(1, scores.round(digits), scores).differing == 0
    assert measure_skew(1, (2 * scores).round(digits), scores).differing > 700


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"release": {"mode": "canary"}}, "name those columns in group and logs.served_version"),
        ({"release": {"share": 0.2}}, "`share` has no effect in the mode auto"),
        ({"logs": {"path": "/{day}", "served_score": "score"}}, "set `served_version` too"),
    ],
)
def test_a_spec_that_could_not_be_read_out_is_refused(sections, message):
    with pytest.raises(ValueError, match=message):
        make_spec(**sections)


def test_versions_and_scores_that_cannot_be_read_are_unknown():
    versions, scores = pa.array(["12", "12.0", "v12", "", "1.5"]), pa.array(["0.5", "", "high", None, "inf"])
    columns = served_columns(versions, scores, np.zeros(5, np.int64), make_spec().logs)
    assert columns[VERSION].to_pylist() == [12, 12, 0, 0, 0]
    np.testing.assert_array_equal(columns[SCORE], [0.5, *[np.nan] * 4])
