"""Which of several active runs works next. tests/stack has a scheduler run them."""

from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
import time_machine
from airflow.sdk.exceptions import AirflowSkipException

from freshrank.state.schedule import Waits
from tests.dags.contexts import context, deliver

DAYS = ["2026-03-08", "2026-03-09", "2026-03-10"]


@pytest.fixture
def runs(dag):
    """One active run for each day, asked for in that order. `goes_on` lets one of them look."""
    task, running, now = dag.get_task("wait"), set(DAYS), datetime.now(UTC)

    def count(_, states, run_ids=None, logical_dates=None):
        days = logical_dates and [f"{each - timedelta(days=1):%Y-%m-%d}" for each in logical_dates]
        return len(running & set(run_ids or running) & set(days or running))

    def goes_on(day, kind="manual"):
        logical_date = datetime.fromisoformat(f"{day}T05:30Z") + timedelta(days=1)
        told = context(logical_date, now + timedelta(seconds=DAYS.index(day)), kind, day=day)
        told["dag_run"].run_id = day
        return task.poke(told | {"ti": SimpleNamespace(get_dr_count=count)})

    return SimpleNamespace(goes_on=goes_on, end=running.remove, pipeline=task.pipeline)


def test_runs_work_one_at_a_time_in_the_order_of_asking_whichever_looks_first(runs):
    for day in DAYS:
        deliver(runs.pipeline, day)
    assert [runs.goes_on(day) for day in DAYS[::-1]] == [False] * 3
    assert [runs.goes_on(day) for day in DAYS[::-1]] == [False, False, True]
    assert runs.goes_on(DAYS[0])  # Its task is retried.
    runs.end(DAYS[0])
    assert [runs.goes_on(day) for day in DAYS[:0:-1]] == [False, True]


def test_a_run_without_logs_says_what_it_waits_for_and_holds_up_no_other(runs):
    deliver(runs.pipeline, DAYS[1])
    assert [runs.goes_on(day) for day in (DAYS[0], DAYS[1], DAYS[1])] == [False, False, True]
    (wait,) = Waits(runs.pipeline.workspace).current()
    assert wait.explanation.startswith(f"The run waits for the logs of {DAYS[0]} until {wait.until:%Y-%m-%d %H:%M} UTC")
    assert f"No data file is at {runs.pipeline.file.parent}/logs/{DAYS[0]}.csv." in wait.explanation


def test_of_two_scheduled_runs_in_line_the_older_gives_way(runs):
    for day in DAYS:
        deliver(runs.pipeline, day)
    assert [runs.goes_on(day, "scheduled") for day in (DAYS[0], *DAYS)] == [False, True, False, False]
    runs.end(DAYS[0])
    with pytest.raises(AirflowSkipException, match=f"The run for {DAYS[2]} is ready too"):
        runs.goes_on(DAYS[1], "scheduled")
    assert runs.goes_on(DAYS[2], "scheduled")


def test_in_a_backfill_a_day_waits_for_the_nearest_earlier_one_that_has_its_logs(runs):
    for day in DAYS[::2]:
        deliver(runs.pipeline, day)
    assert [runs.goes_on(day, "backfill") for day in DAYS] == [True, False, False]
    assert f"until the run for {DAYS[0]}," in Waits(runs.pipeline.workspace).of(DAYS[2]).explanation
    runs.end(DAYS[0])
    assert runs.goes_on(DAYS[2], "backfill")


def test_a_scheduled_run_that_is_held_up_warns_and_names_the_run_ahead(runs, pager):
    for day in DAYS[:2]:
        deliver(runs.pipeline, day)
        runs.goes_on(DAYS[0])
    assert not runs.goes_on(DAYS[1], "scheduled")
    assert not pager.taken
    with time_machine.travel(timedelta(minutes=25)):
        assert not runs.goes_on(DAYS[1], "scheduled")
    assert pager.titles() == [f"shop, {DAYS[1]}: window at risk"]
    assert f"waits until the run {DAYS[0]} has ended" in pager.taken[0]["message"]
