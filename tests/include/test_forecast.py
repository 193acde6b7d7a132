from types import SimpleNamespace

import pytest

from freshrank.lifecycle.versions import Lineage
from freshrank.operations.schedule import RuntimeEstimator, Size
from tests.builders import DAY, described_day, described_run, make_spec, plan_for, workspace_in

SECONDS = {"extract": 130, "train": 1020, "evaluate": 40, "deploy": 10}


@pytest.fixture
def workspace(tmp_path):
    return workspace_in(tmp_path)


def test_there_is_no_forecast_before_the_first_run(workspace):
    assert RuntimeEstimator.recent(workspace) is None


def test_work_grows_with_the_day_and_starting_does_not(workspace):
    described_run(workspace, DAY, rows=1000, seconds=SECONDS, learning=1000, log_bytes=50)
    estimator = RuntimeEstimator.recent(workspace)
    thrice = estimator.expected(150, 150)
    assert thrice == Size(150, 3000, 300)
    work = (30 + 3 * 100) + (20 + 3000 / 0.9) + (30 + 3 * 10) + 10
    assert estimator.seconds_from("extract", thrice) == pytest.approx(1.2 * work + 9 * 3)
    fixed = 1.2 * (20 + 60 + 10) + 5 * 3
    assert estimator.rows_within(fixed + 1.2 * 500, thrice) == pytest.approx(450)
    assert (estimator.rows_within(fixed - 1, thrice), estimator.rows_within(5000, thrice)) == (0, 3000)


def test_one_slow_run_does_not_set_the_pace(workspace):
    for day, seconds in (("2026-03-01", 10), ("2026-03-02", 10), ("2026-03-03", 900)):
        described_run(workspace, day, seconds={"deploy": seconds})
    assert RuntimeEstimator.recent(workspace).seconds_from("deploy", Size(0, 0, 0)) == 15


def test_a_shortened_plan_keeps_the_newest_slices_and_its_children_leave_the_rest_out():
    spec = make_spec(holdout={"min_rows": 1, "min_positives": 1})
    days = [described_day(day, 10, 100, 30) for day in ("2026-03-09", DAY, "2026-03-11")]
    whole = plan_for(spec, days[:2], Lineage())
    assert whole.shortened(1900) is whole.shortened(99) is None
    plan = whole.shortened(399)
    assert ([part.index for part in plan.train], plan.holdout) == ([6, 7, 8], whole.holdout)
    assert plan.coverage.learnt == {DAY: [6, 7, 8]}
    assert plan.coverage.left_out == {"2026-03-09": list(range(10)), DAY: list(range(6))}
    assert "The oldest 1,600 rows were left out" in plan.start

    parent = SimpleNamespace(plan=plan, checkpoint_loss=None, best_baseline_for_successors=lambda: None)
    parent.as_baseline = lambda: {"version": 1, "run": "r"}
    child = plan_for(spec, days, Lineage(parent))
    assert [part.id for part in child.train[:2]] == [f"{DAY}/09", "2026-03-11/00"]
    assert (child.coverage.left_out, child.rows_left_out) == (plan.coverage.left_out, 0)
    assert plan_for(spec, days, Lineage(parent), full_retrain=True).train_rows == 2900
