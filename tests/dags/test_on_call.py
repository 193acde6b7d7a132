"""The rules of paging. tests/stack has Airflow call them."""

import asyncio
import time
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
import time_machine
from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException, TaskDeferred

import freshrank_airflow
from freshrank.errors import RefusedError
from freshrank.operations.alerts import Alert
from freshrank.operations.incidents import Incidents
from freshrank.operations.window import watching_window
from freshrank.state.journal import Journal
from freshrank_airflow.failures import page_failure, resolve_task_failure, warn_task_failed
from freshrank_airflow.priority import DeadlineFirst
from freshrank_airflow.run_params import deadline_for, log_day
from freshrank_airflow.window import page_missed
from freshrank_jobs.context import Context
from tests.builders import DAY, described_run, go_live
from tests.dags.contexts import context, deliver


@pytest.fixture
def pipeline(dag):
    return dag.get_task("wait").pipeline


def scheduled(minutes_ago, run_type="scheduled", **params):
    return context(None, datetime.now(UTC) - timedelta(minutes=minutes_ago), run_type, **params)


def test_late_logs_warn_once_and_their_arrival_resolves_it(dag, pipeline, pager):
    sensor = dag.get_task("wait")
    assert not sensor.poke(scheduled(23, day=DAY))
    assert not pager.taken
    assert not any(sensor.poke(scheduled(minutes, day=DAY)) for minutes in (25, 26))
    deliver(pipeline, DAY)
    assert sensor.poke(scheduled(27, day=DAY))
    assert pager.titles() == [f"shop, {DAY}: late logs", f"Resolved: shop, {DAY}: late logs"]


def test_logs_are_late_sooner_when_a_run_needs_most_of_its_window_and_given_up_at_its_end(dag, pipeline, pager):
    described_run(pipeline.workspace, "2026-03-01", seconds={"train": 95 * 60})
    dag.get_task("wait").poke(scheduled(10, day=DAY))
    assert "A usual run needs 1 h 54 min." in pager.taken[0]["message"]
    with pytest.raises(AirflowFailException, match="did not arrive"):
        dag.get_task("wait").poke(scheduled(121, day=DAY))


def test_a_stage_that_eats_the_later_ones_time_warns_while_it_runs(pipeline, pager):
    run = described_run(pipeline.workspace, "2026-03-01", seconds={"deploy": 1000})

    def watching(minutes_ago):
        deadline = deadline_for(pipeline, scheduled(minutes_ago, day=DAY))
        return watching_window(pipeline.settings, pipeline.spec, deadline, "register", run.name)

    with watching(0):
        pass
    with watching(120 - (1203 + 5) / 60):
        assert not pager.taken
        for _ in range(300):
            time.sleep(0 if pager.taken else 0.1)
    assert "register is taking longer than forecast" in pager.taken[0]["message"]


@pytest.mark.parametrize(
    ("run_type", "state", "pages"),
    [("scheduled", "queued", 1), ("scheduled", "failed", 1), ("scheduled", "success", 0), ("backfill", "running", 0)],
)
@pytest.mark.usefixtures("dag")
def test_a_deadline_pages_only_for_an_unfinished_unattended_run(pager, run_type, state, pages):
    run = {"dag_run_id": "r", "run_type": run_type, "state": state, "run_after": "2026-03-11T01:00:00Z"}
    told = {"dag_run": run, "deadline": {"deadline_time": datetime(2026, 3, 11, 6, tzinfo=UTC)}}
    asyncio.run(page_missed(told, "shop", "UTC", False))
    assert pager.titles() == [f"shop, {DAY}: window missed"] * pages


def test_a_refusal_pages_once_and_not_for_a_backfill_or_a_day_older_than_the_live_one(dag, pipeline, pager):
    told = scheduled(1) | {"dag": dag}
    day = log_day(told, pipeline.spec.logs)
    journal = Journal(pipeline.workspace)
    journal.fail(journal.begin(day, "deploy"), RefusedError("Too weak."))
    page_failure(scheduled(1, "backfill") | {"dag": dag})
    go_live(pipeline.workspace, "2999-01-01")
    page_failure(told)
    assert not pager.taken
    go_live(pipeline.workspace, "2001-01-01", 2)
    page_failure(told)
    page_failure(told)
    assert pager.titles() == [f"shop, {day}: refusal"]
    assert pager.taken[0]["message"].startswith("Cause: Too weak.\nStage: deploy")


def test_two_runs_that_an_asset_starts_for_one_day_each_keep_their_deadline(dag, pipeline, pager):
    runs = [scheduled(minutes, "asset_triggered", day=DAY) | {"dag": dag} for minutes in (2, 1)]
    for name, told in zip(("first", "second"), runs, strict=True):
        told["dag_run"].run_id = name
        dag.get_task("wait").poke(told)
    for told in runs:
        own = deadline_for(pipeline, told)
        assert Context(pipeline.settings, pipeline.spec, DAY, due=own.due).deadline == own
    journal = Journal(pipeline.workspace)
    journal.fail(journal.begin(DAY, "deploy", None, "first"), RefusedError("Too weak."))
    page_failure(runs[0])
    assert pager.titles() == [f"shop, {DAY}: refusal"]


def test_a_task_that_fails_warns_until_it_succeeds(dag, pager):
    told = scheduled(0) | {"task": dag.get_task("wait"), "exception": OSError("No space left")}
    for callback in (warn_task_failed, warn_task_failed, resolve_task_failure, resolve_task_failure):
        callback(told)
    assert [alert["type"] for alert in pager.taken] == ["warning", "success"]


def test_a_backfill_that_could_go_live_waits_for_the_day_before(dag, pipeline):
    running = [datetime(2026, 3, 10, 5, 30, tzinfo=UTC)]
    ti = SimpleNamespace(get_dr_count=lambda _, logical_dates, states: int(logical_dates == running))
    told = context(datetime(2026, 3, 11, 5, 30, tzinfo=UTC), None, "backfill") | {"ti": ti}
    deliver(pipeline, DAY)
    assert not dag.get_task("wait").poke(told)
    go_live(pipeline.workspace, "2026-04-01")
    assert dag.get_task("wait").poke(told)


def test_a_run_with_a_deadline_outweighs_a_manual_one_and_that_any_backfill():
    now, old = datetime.now(UTC).isoformat(), "2020-01-01T01:00:00+00:00"
    runs = [
        f"scheduled__{now}",
        f"asset_triggered__{now}_x1",
        f"manual__{now}",
        f"backfill__{now}",
        f"scheduled__{old}",
    ]
    assert [DeadlineFirst().get_weight(SimpleNamespace(run_id=run)) for run in runs] == [100, 100, 50, 1, 1]


def test_a_failed_run_and_its_missed_window_page_once_while_the_state_is_broken(dag, pipeline, pager):
    pipeline.settings.storage.mkdir()
    (pipeline.settings.storage / "state.db").write_bytes(b"damage" * 1000)
    told = scheduled(1) | {"dag": dag}
    for _ in range(2):
        page_failure(told)
    run = {"dag_run_id": "r", "run_type": "scheduled", "state": "failed", "run_after": str(told["dag_run"].run_after)}
    missed = {"dag_run": run, "deadline": {"deadline_time": datetime.now(UTC)}}
    asyncio.run(page_missed(missed, "shop", pipeline.spec.logs.timezone, False))
    asyncio.run(page_missed(missed, "other", "UTC", False))
    assert [alert["title"].partition(": ")[2] for alert in pager.taken] == ["failure", "window missed"]


def test_the_form_expects_the_version_that_was_live_when_it_was_sent(dag, pipeline):
    go_live(pipeline.workspace, "2026-03-09", 4)
    told = scheduled(0, "manual", action="rollback", version=None, reason="It is bad.")
    go_live(pipeline.workspace, "2026-03-08", 3, "rollback")
    assert "--if-live=4" in freshrank_airflow.override_dags()[0].get_task("override").command(told).arguments


def test_a_first_run_for_a_time_before_the_dag_was_switched_on_is_skipped_and_pages_nobody(dag, pager):
    def made_late(minutes_ago):
        told = scheduled(minutes_ago)
        told["dag_run"].start_date = now = datetime.now(UTC)
        run = {"dag_run_id": "r", "run_type": "scheduled", "state": "queued", "queued_at": str(now)}
        run["run_after"] = str(told["dag_run"].run_after)
        due = {"deadline_time": told["dag_run"].run_after + timedelta(hours=2)}
        asyncio.run(page_missed({"dag_run": run, "deadline": due}, "shop", "America/New_York", False))
        return told

    with pytest.raises(AirflowSkipException, match="first switched on after its time"):
        dag.get_task("wait").execute(made_late(480))
    assert not pager.taken
    with time_machine.travel(timedelta(days=1)), pytest.raises(TaskDeferred):
        dag.get_task("wait").execute(made_late(480))
    assert [title.rpartition(": ")[2] for title in pager.titles()] == ["window missed"]


def test_a_first_run_that_the_watchdog_has_paged_for_is_not_skipped(dag, pipeline, pager):
    Incidents.of(pipeline.settings, "shop").report(Alert(kind="not-started", day=DAY, stage="wait", cause="Paused."))
    told = scheduled(20)
    told["dag_run"].start_date = datetime.now(UTC)
    with pytest.raises(TaskDeferred):
        dag.get_task("wait").execute(told)
    assert [alert["type"] for alert in pager.taken] == ["failure", "success"]
