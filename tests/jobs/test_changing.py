"""Edits to the spec of a live pipeline, from logs to verdict."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from freshrank.errors import RefusedError
from freshrank.evaluation.gate import Verdict
from freshrank.evaluation.results import Evaluation
from freshrank.periods import shifted
from freshrank.state.journal import recent_quality
from freshrank.state.quarantine import Quarantine
from freshrank.state.runs import Run, Versions
from freshrank_jobs.context import Context
from freshrank_jobs.release.overrides import approve
from freshrank_jobs.stages.runner import run_stage
from tests.builders import DAY, STAGES, make_spec

pytestmark = pytest.mark.usefixtures("spark")
ROWS = 12_000


class Editor:
    def __init__(self, pipeline, folder, **logs):
        self.pipeline, self.folder, self.logs = (
            pipeline,
            folder,
            {"path": f"{folder}/{{day}}.parquet", "time": "at"} | logs,
        )
        self.offset = -1

    def run(self, categorical, numeric=(), without=(), again=False, **sections):
        self.offset += not again
        day, rng = shifted(DAY, self.offset), np.random.default_rng(self.offset)
        item, os, noise = rng.integers(0, 10, (3, ROWS))
        price = rng.normal(size=ROWS)
        clicked = rng.random(ROWS) < 1 / (1 + np.exp(0.5 - 0.7 * (-1) ** item - 0.5 * (-1) ** os - 0.4 * price))
        columns = {"at": np.datetime64(day, "s") + np.sort(rng.integers(0, 86_400, ROWS)), "clicked": clicked}
        # A spec that uses the price rejects one row in fifty, so two specs' records do not line up.
        columns |= {
            "item": item,
            "os": os,
            "noise": noise,
            "price": np.where(rng.random(ROWS) < 0.02, "x", price.round(2)),
        }
        columns |= {"dwell": clicked * rng.lognormal(size=ROWS)}
        if not again:
            pq.write_table(pa.table(columns).drop_columns(without), self.folder / f"{day}.parquet")
        features = {"categorical": categorical, "numeric": list(numeric)}
        spec = make_spec(name=self.pipeline.name, logs=self.logs, features=features, train={"epochs": 1}, **sections)
        context, source = Context(self.pipeline.settings, spec, day), ""
        with suppress(RefusedError):
            for stage in STAGES:
                source = run_stage(stage, replace(context, source=source))
        if held := Versions(self.pipeline.workspace).held():
            approve(self.pipeline.settings, spec, held.number, "ann", "the callers have moved")
        run = Run(self.pipeline.workspace, source)
        return run.plan, run.require(Evaluation), run.require(Verdict)


def check(verdict, name):
    return next(each for each in verdict.checks if each.name == name)


def test_every_edit_of_the_features_starts_warm_and_is_compared_on_the_same_rows(pipeline, tmp_path):
    editor = Editor(pipeline, tmp_path)
    editor.run(["item", "noise"])

    plan, evaluation, verdict = editor.run(["item", "noise", "os"], ["price"])
    assert plan.start == "Went on from version 1. New features: os, price."
    assert recent_quality(pipeline.workspace)[-1].auc == pytest.approx(evaluation.main["baseline"].auc, abs=0.05)
    ours, theirs = evaluation.main["candidate"], evaluation.main["baseline"]
    assert ours.rows == theirs.rows > 0.95 * plan.holdout_rows
    assert theirs.auc == pytest.approx(evaluation.baselines["baseline"].own_auc, abs=0.05)
    assert ours.auc - theirs.auc > 0.03
    assert f"It is {ours.auc - theirs.auc:+.4f}" in verdict.reason
    assert pipeline.live() == 2

    _, _, verdict = editor.run(["noise", "os"], ["price"])
    assert check(verdict, "baseline").outcome == "failed"
    plan, _, verdict = editor.run(["item", "os"], ["price"], again=True)
    assert plan.start == "Went on from version 2."
    assert check(verdict, "baseline").outcome in ("passed", "inconclusive")
    assert pipeline.live() == 4
    assert not Quarantine(pipeline.workspace).decisions()


@pytest.mark.faults
def test_a_logged_leak_is_stopped_by_name_and_a_column_that_is_gone_wedges_nothing(pipeline, tmp_path):
    editor = Editor(pipeline, tmp_path)
    editor.run(["item", "noise"])
    assert "shuffling 'dwell'" in editor.run(["item", "noise"], ["dwell"])[2].reason
    assert pipeline.live() == 1
    verdict = editor.run(["item"], without=["noise"])[2]
    assert "no longer fits the logs" in check(verdict, "baseline").detail
    assert pipeline.live() == 3
    assert editor.run(["item"], ["dwell"], gate={"trusted": ["dwell"]})[2].passed


@pytest.mark.faults
def test_the_rows_of_a_query_are_matched_too(pipeline, tmp_path):
    editor = Editor(pipeline, tmp_path, sql="SELECT * FROM logs")
    editor.run(["item"])
    plan, evaluation, _ = editor.run(["item", "os"])
    ours, theirs = evaluation.main["candidate"], evaluation.main["baseline"]
    assert theirs.rows > 0.99 * plan.holdout_rows
    assert 0.62 < theirs.auc < ours.auc - 0.02
