"""Accuracy over several days, at a size that fits CI. benchmarks/accuracy.py has the large comparisons."""

import numpy as np
import pyarrow as pa
import pytest
from sklearn.metrics import roc_auc_score

from benchmarks import freshness, news, tabular
from freshrank.lifecycle.plan import batch_size_for
from freshrank.periods import periods_between
from freshrank.records.schema import Schema
from freshrank.spec.loading import load_spec, spec_text
from freshrank.state.experiments import Experiment
from freshrank_jobs.cli.experiments import tune_spec
from freshrank_jobs.experiments.backtest import backtest
from freshrank_jobs.simulate import Workload
from freshrank_jobs.simulate.write import simulate
from tests.builders import Student, make_spec, write_slice

pytestmark = pytest.mark.slow
TRAILING = pytest.mark.xfail(reason="the regression leads by 0.010, as the performance page says", strict=True)


@pytest.mark.usefixtures("spark")
def test_under_drift_warm_starts_beat_a_frozen_model_and_match_a_full_retrain(settings):
    auc = freshness.simulated_feed(settings, "2026-01-05", 10_000)
    print(auc)
    assert auc["warm"] >= auc["frozen"] + 0.02
    assert auc["warm"] >= auc["from_nothing"] - 0.003


@pytest.mark.usefixtures("spark", "public_data")
def test_on_movietweetings_warm_starts_match_a_daily_regression_and_beat_a_frozen_model(settings):
    auc = freshness.movietweetings(settings)
    print(auc)
    assert auc["warm"] >= auc["regression"] - 0.004
    assert auc["warm"] >= auc["frozen"] + 0.01


@pytest.mark.usefixtures("spark", "public_data")
def test_on_movietweetings_counters_beat_the_daily_regression(settings):
    auc = freshness.movietweetings(settings, counters=True, last_day="2013-08-07")
    print(auc)
    assert auc["warm"] > auc["regression"]


@pytest.mark.usefixtures("spark")
def test_on_news_history_beats_ids_and_comes_close_to_lightgbm(settings):
    auc = news.within_a_request(settings, learnt_days=2, scored_days=1, rows_a_day=20_000)
    print(auc)
    assert auc["counters, uncrossed"] >= auc["ids, uncrossed"] + 0.08
    assert auc["counters"] >= auc["ids"] + 0.06
    assert auc["all"] > auc["all, refreshed daily"]
    assert auc["all"] >= auc["LightGBM"] - 0.01
    assert auc["a logged sequence"] > auc["the same as a pooled list"]
    assert auc["LightGBM on random labels"] == pytest.approx(0.5, abs=0.01)


@pytest.mark.quality
@pytest.mark.usefixtures("spark")
@pytest.mark.parametrize("name", [*tabular.LOGS, pytest.param("MovieTweetings", marks=TRAILING)])
def test_untuned_we_are_level_with_the_best_of_a_regression_lightgbm_and_catboost(settings, request, name):
    from benchmarks import defaults  # Only `make quality` installs CatBoost.

    if name in tabular.LOGS:
        log = tabular.LOGS[name](np.random.default_rng(1))
    else:
        log = defaults.movietweetings(request.getfixturevalue("public_data"))
    auc = defaults.aucs(settings, log)
    print(auc)
    assert auc["freshrank"] >= max(auc.values()) - 0.005


@pytest.mark.usefixtures("spark")
def test_a_few_trials_from_a_bad_spec_recover_the_defaults_on_later_days(settings, tmp_path, capfd):
    days = periods_between("2026-01-01", "2026-01-04", hourly=False)
    defaults = simulate(tmp_path / "feed", Workload.FEED, "feed", days, 8000, seed=1)
    bad, tuned = defaults.with_name("bad.yaml"), defaults.with_name("tuned.yaml")
    changes = {"train.learning_rate": 0.05, "train.embedding_rate": 0.002, "train.epochs": 3, "model.embedding_dim": 2}
    bad.write_text(spec_text(defaults, changes))
    tune_spec(settings, Experiment.search(bad, 4, days[1], days[-1]))
    tuned.write_text((searched := capfd.readouterr()).out)
    auc = {
        file.stem: backtest(settings, load_spec(file), days[1:], False, len).days[-1].auc for file in (defaults, tuned)
    }
    print(searched.err, auc)
    assert "tuned wins" in searched.err
    assert auc["tuned"] >= auc[defaults.stem] - 0.001


def test_where_the_signal_is_in_interactions_every_deep_network_beats_the_wide_one(tmp_path):
    rng = np.random.default_rng(0)
    tastes, styles = rng.normal(size=(200, 3)), rng.normal(size=(50, 3))
    user, item = rng.integers(0, 200, 220_000), rng.integers(0, 50, 220_000)
    chance = 1 / (1 + np.exp(1 - (tastes[user] * styles[item]).sum(1)))
    rows = pa.table({"user": user, "item": item, "_label_click": (rng.random(220_000) < chance).astype(np.int8)})
    spec = make_spec(features={"categorical": ["user", "item"]})
    train, holdout = (
        [write_slice(tmp_path, Schema.of(spec), [part], index=at)]
        for at, part in enumerate([rows.slice(0, 200_000), rows.slice(200_000)])
    )

    def auc_of(**model):
        student = Student(tmp_path, train, make_spec(features=spec.features, model=model))
        student.learn(batch_size_for(200_000))
        return roc_auc_score(*student.score(holdout)[:2])

    wide = auc_of(kind="wide")
    deep = {kind: auc_of(kind=kind) for kind in ("wide_deep", "dcn", "dcn_v2", "ple")}
    deep["low rank"] = auc_of(kind="dcn_v2", rank=8)
    print(wide, deep, roc_auc_score(rows["_label_click"], chance))
    assert min(deep.values()) > wide + 0.1
