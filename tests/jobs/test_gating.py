"""What goes live under the default gate, from records to servers."""

import math

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy.special import expit

from freshrank.clients.serving import STABLE_ROUTE
from freshrank.evaluation.live_quality import Readout
from freshrank.evaluation.results import Evaluation
from freshrank.operations.incidents import Incidents
from freshrank.periods import shifted
from freshrank.state.journal import history
from freshrank.state.quarantine import Quarantine
from freshrank.state.runs import Run
from freshrank_jobs.context import Context
from freshrank_jobs.release.challenger import decide_on_challenger
from freshrank_jobs.release.overrides import approve
from freshrank_jobs.stages.extract import extract
from freshrank_jobs.training import learner
from freshrank_jobs.training.served_model import as_served
from freshrank_models.scorer import score
from tests.builders import DAY, make_spec, manifests_of, shop_rows, with_column
from tests.jobs.test_ranking import run_stages

ITEMS = {"features": {"categorical": ["item"]}, "model": {"kind": "wide"}}
DEFAULTS = {"model": {}, "train": {"epochs": "auto"}}
TWO_LABELS = ITEMS | {"labels": {"click": "clicked", "like": "liked"}}


def item_rows(count, seed=0, moves=0):
    """Even items are clicked more, and the first ten are liked more. `moves` is added to the clicks' log odds."""
    rng = np.random.default_rng(seed)
    item = rng.integers(0, 20, count)
    chances = {"_label_click": expit(-1.5 + (-1) ** item + moves), "_label_like": np.where(item < 10, 0.4, 0.05)}
    labels = {name: (rng.random(count) < own).astype(np.int8) for name, own in chances.items()}
    return pa.table({"item": item.astype(str)} | labels)


def served_means(pipeline):
    scores = pipeline.servers()[0].predict({"item": [*map(str, range(20))]}, ["click", "like"])
    return {label: np.mean(own) for label, own in scores.items()}


def evaluation_of(pipeline, summary):
    return Run(pipeline.workspace, summary.run).require(Evaluation)


@pytest.mark.parametrize("mode", ["auto", "canary"])
def test_a_candidate_that_cannot_be_compared_is_held_day_after_day_until_it_is_approved(pipeline, mode):
    def sections(query):
        logs = {"path": "/logs/{day}", "time": "at", "sql": query, "served_version": "version"}
        return {"logs": logs, "group": "user", "release": {"mode": mode}}

    first = pipeline.run(0, **sections("SELECT * FROM logs"))
    edited = sections("SELECT * FROM logs WHERE true")
    edited["logs"]["derive"] = {"price": "1"}
    held = [pipeline.run(offset, **edited) for offset in (1, 2)]
    assert [each.outcome for each in held] == ["held", "held"]
    assert f"AUC of {held[1].auc:.4f}, and version 1 had {first.auc:.4f}" in held[1].reason
    assert "freshrank approve SPEC 3" in held[1].reason
    assert [each.alert.kind for each in Incidents.of(pipeline.settings, pipeline.name).unresolved()] == ["held"]

    spec = make_spec(name=pipeline.name, **edited)
    tie = Readout(live=1, challengers=[2, 3], looks=99, rates=(0.1, 0.1), gain=0, low=-0.01, high=0.01, sums=[])
    decide_on_challenger(pipeline.settings, spec, shifted(DAY, 3), tie)
    assert pipeline.live() == 1

    approve(pipeline.settings, spec, 3, "ann", "the query is right")
    assert pipeline.live() == 3
    assert pipeline.run(3, **edited).baseline_auc > 0.7
    assert Incidents.of(pipeline.settings, pipeline.name).unresolved() == []


def test_a_worse_model_does_not_replace_the_live_one_of_its_own_day(pipeline):
    pipeline.run(0, rows=shop_rows(20_000))
    edits = {"train": {"batch_size": 1800, "embedding_rate": 1e-4}, "gate": {"min_auc": 0.5}}
    worse = pipeline.run(0, rows=shop_rows(20_000), **edits)
    assert worse.outcome == "held", worse.reason
    assert "clearly worse than version 1, of the same day" in worse.reason
    assert pipeline.live() == 1


def test_a_day_whose_second_label_is_shuffled_is_refused_and_left_out(pipeline):
    pipeline.run(0, rows=item_rows(6000), **TWO_LABELS)
    rows = item_rows(6000, 1)
    shuffled = with_column(rows, "_label_like", np.random.default_rng(0).permutation(rows["_label_like"]))
    broken = pipeline.run(1, rows=shuffled, **TWO_LABELS)
    assert broken.outcome == "refused"
    assert "for like" in broken.reason
    assert pipeline.run(2, rows=item_rows(6000, 2), **TWO_LABELS).outcome == "promoted"
    assert [decision.day for decision in Quarantine(pipeline.workspace).decisions()] == [shifted(DAY, 1)]


@pytest.mark.parametrize("keep_negatives", [1, 0.5])
def test_nulls_in_one_label_bias_no_served_score(pipeline, keep_negatives):
    rows, rng = item_rows(20_000), np.random.default_rng(1)
    clicked, liked = (rows[name].to_numpy() for name in ("_label_click", "_label_like"))
    with_nulls = with_column(rows, "_label_like", pa.array(liked, mask=(clicked == 1) & (rng.random(20_000) < 0.8)))
    with_nulls = with_column(with_nulls, "_label_click", pa.array(clicked, mask=rng.random(20_000) < 0.2))
    summary = pipeline.run(0, rows=with_nulls, train={"keep_negatives": keep_negatives}, **TWO_LABELS)
    assert not evaluation_of(pipeline, summary).offsets
    assert served_means(pipeline) == pytest.approx({"click": clicked.mean(), "like": liked.mean()}, rel=0.07)


def test_a_model_with_a_label_that_is_never_known_is_held(pipeline):
    summary = pipeline.run(0, rows=with_column(item_rows(4000), "_label_like", [None] * 4000), **TWO_LABELS)
    assert summary.outcome == "held"
    assert "like is null in every row of the holdout" in summary.reason


@pytest.mark.parametrize("kind", ["categorical", "numeric"])
def test_calibration_is_judged_at_the_logged_position(pipeline, kind):
    position = np.random.default_rng(1).integers(1, 9, 20_000)
    rows = item_rows(20_000, moves=-np.log(position))
    rows = rows.append_column("position", pa.array(position, pa.float32() if kind == "numeric" else None))
    features = {"categorical": ["item"], "numeric": [], "training_only": {"position": 1}}
    features[kind].append("position")
    summary = pipeline.run(0, rows=rows, features=features, labels=TWO_LABELS["labels"])
    assert summary.outcome == "promoted", summary.reason
    assert not evaluation_of(pipeline, summary).offsets
    assert served_means(pipeline)["click"] == pytest.approx(expit([-0.5, -2.5]).mean(), rel=0.2)


def test_a_first_model_is_not_refused_because_the_newest_rows_have_a_lower_rate(pipeline):
    summary = pipeline.run(0, rows=item_rows(10_000, moves=np.repeat([0, -0.6], [7500, 2500])), **TWO_LABELS)
    assert evaluation_of(pipeline, summary).main["candidate"]["calibration"] > 1.35
    assert summary.outcome == "promoted", summary.reason


@pytest.mark.parametrize("odds", [12, 1 / 12])
def test_a_first_models_own_offset_is_corrected_in_what_is_served(pipeline, monkeypatch, odds):
    def learn(trainer, *arguments, real=learner.learn, **options):
        done = real(trainer, *arguments, **options)
        trainer.ranker.bias.assign_add([math.log(odds), 0])
        return done

    monkeypatch.setattr(learner, "learn", learn)
    summary = pipeline.run(0, rows=item_rows(10_000), **TWO_LABELS)
    assert "the odds of its scores for click were multiplied by" in summary.reason
    assert served_means(pipeline) == pytest.approx({"click": expit([-0.5, -2.5]).mean(), "like": 0.225}, rel=0.07)


@pytest.mark.parametrize("moves", [(0, -2.5), (-2.5, 0)], ids=["newest rows", "older rows"])
def test_a_first_model_does_not_go_live_if_some_rows_have_lost_most_of_their_clicks(pipeline, moves):
    summary = pipeline.run(0, rows=item_rows(20_000, moves=np.repeat(moves, [15_000, 5000])), **TWO_LABELS)
    assert summary.outcome == "refused"
    assert "miscalibrated" in summary.reason
    assert ("set logs.label_delay" in summary.reason) == (moves[1] < 0)


@pytest.mark.usefixtures("spark")
def test_a_first_model_is_calibrated_in_hours_that_it_has_not_learnt_and_on_the_next_day(pipeline, tmp_path):
    rng, count = np.random.default_rng(9), 20_000
    appeal, keenness = rng.normal(0, 0.9, 10), rng.normal(0, 0.5, 2000)
    for day in (DAY, shifted(DAY, 1)):
        item, user = rng.integers(0, 10, count), rng.integers(0, 2000, count)
        columns = {"at": np.datetime64(day, "s") + np.sort(rng.integers(0, 86_400, count)), "item": item, "user": user}
        chances = expit(appeal[item] + keenness[user] - 1.5)
        pq.write_table(pa.table(columns | {"clicked": rng.random(count) < chances}), tmp_path / f"{day}.parquet")
    counters = {"i": {"by": "item", "windows": ["1h", "1d"]}, "u": {"by": "user", "windows": ["1h"]}}
    features = {"categorical": ["user", "item"], "wide_crosses": [], "time": ["hour"], "counters": counters}
    logs = {"path": f"{tmp_path}/{{day}}.parquet", "time": "at"}
    spec = make_spec(name=pipeline.name, logs=logs, features=features | {"refresh": "1h"}, **DEFAULTS)
    run = run_stages(Context(pipeline.settings, spec, DAY)).run()
    assert pipeline.live() == 1
    assert not run.require(Evaluation).offsets
    tomorrow = manifests_of(pipeline.workspace, extract(Context(pipeline.settings, spec, shifted(DAY, 1))))[-1]
    scores = score(as_served(run), pipeline.workspace.records, tomorrow.slices).scores
    assert scores.mean() == pytest.approx(chances.mean(), rel=0.15)


@pytest.mark.usefixtures("spark")
def test_a_run_warns_if_its_model_only_tells_requests_apart(pipeline, tmp_path):
    rng = np.random.default_rng(0)
    page, shown = rng.integers(0, 10, 3000), np.argsort(rng.random((3000, 30)))[:, :6]
    clicked = rng.random(shown.shape) < np.where(page % 2, 0.5, 0.1)[:, None]
    clicks = [items[own].tolist() for items, own in zip(shown, clicked, strict=True)]
    pq.write_table(pa.table({"page": page, "shown": shown.tolist(), "clicks": clicks}), tmp_path / f"{DAY}.parquet")
    logs = {"path": f"{tmp_path}/{{day}}.parquet", "expand": {"shown": "shown", "clicked": "clicks"}}
    spec = make_spec(name=pipeline.name, logs=logs, features={"categorical": ["page", "item"], "wide_crosses": []})
    run_stages(Context(pipeline.settings, spec, DAY))
    assert "within one request, so the model hardly ranks" in history(pipeline.workspace)[-1].reason


@pytest.mark.parametrize(("trusted", "outcome"), [([], "held"), (["price"], "promoted")])
def test_a_first_model_that_one_feature_makes_all_but_perfect_needs_approval(pipeline, trusted, outcome):
    rows = shop_rows(4000)
    dwell = rows["price"].to_numpy() + 500 * rows["_label_click"].to_numpy().astype(np.float32)
    summary = pipeline.run(0, rows=with_column(rows, "price", dwell), gate={"trusted": trusted}, **DEFAULTS)
    assert summary.outcome == outcome
    assert ("rests on 'price', which may give the label away" in summary.reason) is (outcome == "held")
    assert pipeline.servers()[0].answering(STABLE_ROUTE) == (None if outcome == "held" else 1)
