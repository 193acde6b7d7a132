import json
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import mlflow
import numpy as np
import pyarrow as pa
import pytest

from freshrank.errors import PermanentError
from freshrank.evaluation.results import Evaluation
from freshrank.logs.arrays import with_columns
from freshrank.state.runs import Epochs, Run, Training
from freshrank_jobs.cli.explain import explain_live
from freshrank_jobs.stages.train import train
from tests.builders import shop_rows

FEATURES = {"categorical": ["strong", "idle", "os"], "numeric": ["weak", "static"], "multi": {"tags": {}, "junk": {}}}
FEATURES |= {"wide_crosses": [["strong", "idle"]]}


def known_effects(count):
    """On the os `tv`, labels are a coin's toss."""
    rng = np.random.default_rng(0)
    strong, idle, tag, junk = rng.integers(0, 20, (4, count))
    (weak, static), os = (
        rng.normal(size=(2, count)).astype(np.float32),
        rng.choice(["web", "app", "tv"], count, p=[0.45, 0.45, 0.1]),
    )
    logits = (1.5 * (-1) ** strong + 0.9 * (-1) ** tag + 0.5 * weak) * (os != "tv")
    lists = {
        "tags": [f"{own}|x" if own > 9 else str(own) for own in tag],
        "junk": ["|".join("abc"[: own % 4]) for own in junk],
    }
    columns = {"strong": strong, "idle": idle, "os": os, "weak": weak, "static": static, **lists}
    return pa.table(columns | {"_label_click": (rng.random(count) < 1 / (1 + np.exp(-logits))).astype(np.int8)})


def test_features_are_ranked_by_their_true_effects_and_noise_is_worth_nothing(pipeline, capfd):
    with pytest.raises(PermanentError, match=r"No model .* is live"):
        explain_live(pipeline.settings, pipeline.spec, as_json=True)
    run = Run(pipeline.workspace, pipeline.run(0, rows=known_effects(30_000), features=FEATURES).run)
    capfd.readouterr()
    explain_live(pipeline.settings, pipeline.spec, as_json=True)
    found = json.loads(capfd.readouterr().out)
    worth = {each["name"]: each for each in found["features"]}
    assert [name for name in worth if name != "os"][:3] == ["strong", "tags", "weak"]
    assert worth["weak"]["low"] > 0
    for name in ("idle", "static", "junk"):
        assert abs(worth[name]["auc_drop"]) < 0.003
        assert worth[name]["low"] < 0.001
    assert (found["worst_slices"][0]["feature"], found["worst_slices"][0]["value"]) == ("os", "tv")

    run.put(run.require(Evaluation).model_copy(update={"explanation": None}))
    explain_live(pipeline.settings, pipeline.spec, as_json=False)
    table = capfd.readouterr().out
    assert f"{worth['strong']['auc_drop']:.4f}" in table
    assert "os: tv" in table


def test_of_many_features_only_those_that_matter_most_are_shuffled(pipeline, monkeypatch, capfd):
    monkeypatch.setattr("freshrank_jobs.training.importance.MOST_FEATURES", 5)
    rows, rng = known_effects(30_000), np.random.default_rng(1)
    # A leak may lie only in whether a number is missing.
    is_missing = rng.random(len(rows)) < np.where(rows["_label_click"], 0.4, 0.1)
    more = {f"noise{at}": rng.normal(size=len(rows)).astype(np.float32) for at in range(30)}
    more["absent"] = np.where(is_missing, np.float32("nan"), np.float32(1))
    rows = with_columns(rows, {name: pa.array(values) for name, values in more.items()})
    features = FEATURES | {"numeric": [*more, *FEATURES["numeric"]]}
    explanation = (
        Run(pipeline.workspace, pipeline.run(0, rows=rows, features=features).run).require(Evaluation).explanation
    )
    assert {worth.name for worth in explanation.features[:4]} == {"strong", "tags", "absent", "weak"}
    assert (len(explanation.features), explanation.not_shuffled) == (5, 33)
    explain_live(pipeline.settings, pipeline.spec, as_json=False)
    assert "33 more features seem less useful" in capfd.readouterr().out


def test_a_rare_label_gets_a_sample_that_has_its_positives_whatever_the_budget(pipeline, monkeypatch):
    monkeypatch.setattr("freshrank_jobs.training.importance.SCORED_ROWS", 100)
    rows = known_effects(30_000)
    rare = rows["_label_click"].to_numpy() * (np.arange(len(rows)) % 10 == 0)
    rows = with_columns(rows, {"_label_click": pa.array(rare, pa.int8())})
    run = Run(pipeline.workspace, pipeline.run(0, rows=rows, features=FEATURES).run)
    assert run.require(Evaluation).explanation.rows > 1500


def test_a_run_chooses_its_epochs_if_there_is_time_and_mlflow_gets_its_curves(pipeline):
    slow = {"epochs": "auto", "embedding_rate": 0.002}
    context = pipeline.prepare(0, shop_rows(8000), train=slow)
    training = context.run().require(Training)
    assert training.epochs > 1
    assert training.rows == context.run().plan.train_rows
    (version,), client = pipeline.registered(), mlflow.MlflowClient()
    curve = client.get_metric_history(version.run_id, "train.loss_curve")
    assert curve[-1].step == training.steps
    assert curve[-1].value < curve[0].value
    assert len(client.get_metric_history(version.run_id, "train.held_back_loss")) >= training.epochs

    context = pipeline.prepare(0, shop_rows(8000), stages=["plan"], train=slow | {"seed": 1})
    train(replace(context, due=datetime.now(UTC) + timedelta(minutes=10), is_backtest=True))
    assert context.run().require(Epochs) == Epochs(count=1)
    assert context.run().require(Training).epochs == 1
