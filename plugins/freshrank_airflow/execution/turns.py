"""Lets one run of a pipeline work at a time. Airflow's own limit would also count the runs that wait for logs."""

import logging
import time
from datetime import UTC, datetime
from typing import Literal

from airflow.sdk import Context
from airflow.sdk.exceptions import AirflowSkipException
from airflow.triggers.base import BaseTrigger

from freshrank.operations.schedule import scheduled_before
from freshrank.operations.window import seconds_between_looks
from freshrank.periods import period_before
from freshrank.pipelines import Pipeline
from freshrank.state.releases import ReleaseLog
from freshrank.state.waits import Wait, Waits
from freshrank_airflow.execution.triggers import EarlierRunTrigger
from freshrank_airflow.run_params import SHORTEST_WAIT, UNATTENDED, log_day

log = logging.getLogger("freshrank")


def running_day_before(pipeline: Pipeline, context: Context) -> BaseTrigger | None:
    """If a backfill's previous day is still running, this one must wait for it, to face the right baseline."""
    run, spec, live = context["dag_run"], pipeline.spec, ReleaseLog(pipeline.workspace).live
    if run.run_type != "backfill" or not run.logical_date or (live and live.day >= log_day(context, spec.logs)):
        return None
    before, waits = scheduled_before(spec, run.logical_date), Waits(pipeline.workspace)
    theirs = period_before(before, spec.logs.timezone, spec.logs.hourly)
    if not context["ti"].get_dr_count(run.dag_id, logical_dates=[before], states=["running"]) or any(
        (each.day, each.needs) == (theirs, "logs") for each in waits.current()
    ):
        return None
    # The first wait is short, since that run may have started with this one, and not yet have looked for its logs.
    seconds = spec.schedule.window_length.total_seconds() if waits.of(run.run_id) else 4 * SHORTEST_WAIT
    _announce(pipeline, context, "day before", f"the run for {theirs}, whose model it goes on from, has ended")
    subject = {"dag": run.dag_id, "logical_date": before.isoformat()}
    return EarlierRunTrigger(seconds_between_looks(spec), time.time() + seconds, **subject)


def take_turn(pipeline: Pipeline, context: Context) -> BaseTrigger | None:
    """Return what to wait for, or None once this run may work. A backfill has a limit of its own."""
    run, waits, count = context["dag_run"], Waits(pipeline.workspace), context["ti"].get_dr_count
    if run.run_type == "backfill" or (holder := waits.holder) == run.run_id:
        waits.end(run.run_id)
        return None

    def is_running(other: str | None) -> bool:
        return bool(other and other != run.run_id and count(run.dag_id, run_ids=[other], states=["running"]))

    line = [each for each in waits.current() if each.needs == "turn" and is_running(each.airflow_run)]
    day = log_day(context, pipeline.spec.logs)
    if run.run_type in UNATTENDED and (later := [each.day for each in line if each.is_unattended and each.day > day]):
        waits.end(run.run_id)
        raise AirflowSkipException(f"The run for {max(later)} is ready too, and learns the logs of {day} as well.")
    ahead = [holder] if holder and is_running(holder) else []
    ahead += [each.airflow_run for each in line if each.asked and each.asked < run.run_after]
    # Runs that were started together get a moment to join the line, so that they work in the order of asking.
    is_in_line = (own := waits.of(run.run_id)) is not None and own.needs == "turn"
    may_go = not ahead and (is_in_line or count(run.dag_id, states=["running"]) <= 1)
    if may_go and waits.take_turn(run.run_id, after=holder):
        return None
    whose = f"the run {ahead[0]} has ended" if ahead else "it has its turn"
    _announce(pipeline, context, "turn", f"{whose}, because a pipeline learns one period at a time")
    wake = time.time() + (pipeline.spec.schedule.window_length.total_seconds() if ahead else SHORTEST_WAIT)
    return EarlierRunTrigger(SHORTEST_WAIT, wake, dag=run.dag_id, run=ahead[0] if ahead else run.run_id)


def _announce(pipeline: Pipeline, context: Context, needs: Literal["turn", "day before"], until: str) -> None:
    run, day = context["dag_run"], log_day(context, pipeline.spec.logs)
    explanation = f"The run for {day} waits until {until}. It then goes on by itself."
    log.info("%s", explanation)
    wait = Wait(
        airflow_run=run.run_id,
        day=day,
        needs=needs,
        explanation=explanation,
        until=datetime.now(UTC) + 2 * pipeline.spec.schedule.window_length,
        asked=run.run_after,
        is_unattended=run.run_type in UNATTENDED,
    )
    Waits(pipeline.workspace).begin(wait)
