"""Days that are corrected or excluded after a model has learnt them."""

from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime

import mlflow
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from freshrank.errors import RefusedError
from freshrank.evaluation.gate import Verdict
from freshrank.lifecycle.quarantine import Decision
from freshrank.lifecycle.versions import Version
from freshrank.periods import shifted
from freshrank.state.journal import history
from freshrank.state.quarantine import Quarantine
from freshrank.state.runs import Retirement, Run, Versions
from freshrank_jobs.context import Context
from freshrank_jobs.stages.extract import extract
from freshrank_jobs.stages.plan import plan
from freshrank_jobs.stages.runner import run_stage
from tests.builders import DAY, STAGES, go_live, make_spec, workspace_in

pytestmark = pytest.mark.usefixtures("spark")
FEATURES = {"categorical": ["item"], "numeric": ["price"]}
COUNTED = FEATURES | {"counters": {"seen": {"by": "item", "windows": ["1d"]}}}
DAYS = [shifted(DAY, offset) for offset in range(6)]


def logged(offset, count=1200, lost_clicks=0.0):
    """Even items are clicked more. The rows are a few seconds apart, and end before noon."""
    rng = np.random.default_rng(offset)
    item = rng.integers(0, 10, count)
    clicked = (rng.random(count) < np.where(item % 2, 0.1, 0.6)) & (rng.random(count) >= lost_clicks)
    times = np.datetime64(DAYS[offset], "s") + np.arange(count) * (40_000 // count)
    return pa.table({"at": times, "item": item, "os": item % 3, "price": rng.random(count), "clicked": clicked})


def repriced(rows):
    return rows.drop_columns("price").append_column("price", pa.array(rows["price"].to_numpy() * 100))


class Planner:
    """Extracts and plans each day for real, and then puts the plan live without training it."""

    def __init__(self, settings, folder, **sections):
        self.settings, self.folder, self.workspace = settings, folder, workspace_in(settings.home)
        self.logs, self.runs = {"path": f"{folder}/{{day}}.parquet", "time": "at"}, []
        self.sections = {"features": FEATURES, "holdout": {"min_rows": 100, "min_positives": 10}} | sections

    def deliver(self, offset, rows):
        pq.write_table(rows, self.folder / f"{DAYS[offset]}.parquet")

    def plan(self, offset):
        if not (self.folder / f"{DAYS[offset]}.parquet").exists():
            self.deliver(offset, logged(offset))
        context = Context(self.settings, make_spec(logs=self.logs, **self.sections), DAYS[offset])
        return Run(self.workspace, plan(replace(context, source=extract(context), is_backtest=True)))

    def run(self, *offsets):
        for offset in offsets:
            self.runs.append(run := self.plan(offset))
            run.checkpoint.folder.mkdir(parents=True)
            run.put(Verdict(checks=[]))
            Versions(self.workspace).add(Version(len(self.runs), DAYS[offset], run.name, "passed"))
            go_live(self.workspace, DAYS[offset], len(self.runs), run=run.name)
        return run.plan

    def exclude(self, offset, **fields):
        Quarantine(self.workspace).record(Decision(day=DAYS[offset], action="exclude", reason="bots", **fields))


@pytest.fixture
def planner(settings, tmp_path):
    return Planner(settings, tmp_path)


def days_of(slices):
    return sorted({DAYS.index(part.day) for part in slices})


def test_a_corrected_day_is_relearnt_and_the_model_that_lacks_its_wrong_rows_goes_live(pipeline, tmp_path):
    logs = {"path": f"{tmp_path}/{{day}}.parquet", "time": "at"}
    spec = make_spec(name=pipeline.name, logs=logs, features=FEATURES)

    def run(offset, lost_clicks=0.0):
        pq.write_table(logged(offset, 10_000, lost_clicks), tmp_path / f"{DAYS[offset]}.parquet")
        context, source = Context(pipeline.settings, spec, DAYS[offset]), ""
        with suppress(RefusedError):
            for stage in STAGES:
                source = run_stage(stage, replace(context, source=source))
        return history(pipeline.workspace)[-1]

    run(0)
    assert run(1, lost_clicks=0.1).outcome == "promoted"
    pq.write_table(logged(1, 10_000), tmp_path / f"{DAYS[1]}.parquet")
    summary = run(2)
    assert summary.start == "Went back to version 1. That unlearns 2026-03-11 (corrected)."
    assert summary.unlearnt == {DAYS[1]: "corrected"}
    assert summary.rows.trained == pytest.approx(20_000, abs=1000)
    assert "against version 2's" in summary.reason
    assert pipeline.live() == 3
    assert mlflow.get_run(pipeline.registered()[-1].run_id).data.params["lineage.start"] == summary.start


def test_a_run_goes_back_to_the_newest_checkpoint_from_before_the_wrong_day_and_only_once(planner):
    planner.run(0, 1, 2)
    planner.deliver(1, repriced(logged(1)))
    unlearning = planner.run(3)
    assert unlearning.parent.version == 1
    assert unlearning.baseline.version == 3
    assert days_of(unlearning.train) == [0, 1, 2, 3]
    assert days_of(unlearning.holdout) == [3]

    # Version 2 is the newest from before this day, but it has learnt the first one's wrong rows.
    planner.exclude(2)
    without = planner.run(4)
    assert without.start == "Went back to version 1. That unlearns 2026-03-12 (excluded)."
    assert days_of(without.train) == [0, 1, 3, 4]
    assert planner.run(5).start == "Went on from version 5."


def test_a_damaged_checkpoint_is_passed_over_and_without_any_the_run_starts_cold(planner):
    planner.run(0, 1, 2)
    planner.exclude(2, revision=planner.runs[2].plan.holdout[0].revision)
    planner.runs[1].put(Retirement(at=datetime.now(UTC), damaged=True))
    assert planner.plan(3).plan.parent.version == 1
    planner.runs[0].put(Retirement(at=datetime.now(UTC)))
    cold = planner.plan(3).plan
    assert cold.start == (
        "Started cold: no checkpoint is left from before the wrong rows. That unlearns 2026-03-12 (excluded)."
    )
    assert days_of(cold.train) == [0, 1, 3]
    assert cold.baseline.version == 3


def test_a_day_that_has_left_the_history_is_unlearnt_once_a_run_has_seen_its_correction(settings, tmp_path):
    planner = Planner(settings, tmp_path, train={"history": "2d"})
    planner.run(0, 1, 2, 3)
    planner.deliver(1, logged(1, lost_clicks=0.5))
    planner.plan(1)
    unlearning = planner.run(4)
    assert unlearning.start == "Went back to version 1. That unlearns 2026-03-11 (corrected)."
    assert unlearning.coverage.skipped == dict.fromkeys(DAYS[:3], "history")


def test_a_sound_delivery_is_not_unlearnt_for_the_quarantine_of_an_earlier_one(settings, tmp_path):
    planner = Planner(settings, tmp_path, train={"history": "3d"})
    planner.run(0)
    planner.deliver(1, logged(1, lost_clicks=0.5))
    settings_then, revision = planner.plan(1).plan.learnt_from[DAYS[1]]
    planner.exclude(1, revision=revision, settings=settings_then)
    planner.deliver(1, logged(1))
    planner.run(2)
    planner.sections["features"] = FEATURES | {"categorical": ["item", "os"]}
    assert DAYS[1] in planner.run(3).coverage.learnt
    assert planner.run(4).start == "Went on from version 3."


@pytest.mark.parametrize("features", [FEATURES, COUNTED], ids=["plain", "counters"])
def test_rows_that_follow_a_days_last_are_learnt_without_going_back(settings, tmp_path, features):
    planner, rows = Planner(settings, tmp_path, features=features), logged(0, 1600)
    planner.deliver(0, rows.slice(0, 1200))
    planner.run(0, 1)
    planner.deliver(0, rows)
    following = planner.run(2)
    assert following.start == "Went on from version 2."
    assert sum(part.rows for part in following.train if part.day == DAY) == 400


def test_the_expiry_of_a_logs_oldest_rows_is_no_correction(planner):
    planner.run(0)
    planner.deliver(0, logged(0).slice(500))
    assert planner.run(1).start == "Went on from version 1."


@pytest.mark.parametrize(
    ("features", "logs", "correction"),
    [(COUNTED, {}, repriced(logged(1))), (FEATURES, {"where": "price < 0.9 OR clicked"}, logged(1, 1100))],
    ids=["features", "filter"],
)
def test_an_edit_to_the_spec_is_no_correction_and_hides_none(planner, features, logs, correction):
    planner.run(0, 1)
    planner.sections["features"], planner.logs = features, planner.logs | logs
    assert planner.plan(2).plan.parent.version == 2
    planner.deliver(1, correction)
    assert planner.run(2).unlearnt == {DAYS[1]: "corrected"}
    assert planner.run(3).start == "Went on from version 3."


@pytest.mark.parametrize("features", [FEATURES, COUNTED], ids=["plain", "counters"])
def test_a_log_that_is_read_whole_each_day_with_late_copies_and_a_changing_table_has_no_correction(
    settings, tmp_path, features
):
    planner = Planner(settings, tmp_path, features=features | {"numeric": ["price", "stock"]}, train={"history": "3d"})
    log, table = tmp_path / "log.parquet", tmp_path / "items.parquet"
    planner.logs |= {"path": str(log), "id": "id", "joins": [{"path": str(table), "key": "item"}]}
    days = []
    for offset in range(5):
        # Each day's first ids repeat the last of the day before.
        days.append(logged(offset).append_column("id", pa.array(np.arange(1200) + 1195 * offset)))
        pq.write_table(pa.concat_tables(days), log)
        pq.write_table(pa.table({"item": range(10), "stock": np.random.default_rng(offset).random(10)}), table)
        assert planner.run(offset).unlearnt == {}
    assert planner.runs[-1].plan.rows_duplicated > 0
