"""Lets one run of a pipeline work at a time. Airflow's own limit would also count the runs that wait for logs."""

import logging
import time
from datetime import UTC, datetime
from functools import partial
from typing import Literal

from airflow.sdk import Context
from airflow.sdk.exceptions import AirflowSkipException
from airflow.triggers.base import BaseTrigger

from freshrank.operations.schedule import scheduled_before
from freshrank.operations.window import seconds_between_looks, warn_if_held_up
from freshrank.periods import period_before
from freshrank.pipelines import Pipeline
from freshrank.spec import Spec
from freshrank.state.releases import ReleaseLog
from freshrank.state.schedule import Wait, Waits
from freshrank_airflow.run_params import SHORTEST_WAIT, UNATTENDED, deadline_for, log_day
from freshrank_airflow.triggers import LOOKS_A_WINDOW, EarlierRunTrigger

log = logging.getLogger("freshrank")
# How many earlier days of a backfill are looked at. Airflow runs ten at once by default.
DAYS_BEFORE = 16


def before_working(pipeline: Pipeline, context: Context) -> BaseTrigger | None:
    """Return what a run that has its logs must wait for, or None once it may work."""
    run = context["dag_run"]
    trigger = (_running_day_before if run.run_type == "backfill" else _take_turn)(pipeline, context)
    if trigger is None:
        Waits(pipeline.workspace).end(run.run_id)
    return trigger


def _running_day_before(pipeline: Pipeline, context: Context) -> BaseTrigger | None:
    """A backfill's day waits for the nearest earlier one that has its logs, so that it faces the right baseline."""
    run, spec, live = context["dag_run"], pipeline.spec, ReleaseLog(pipeline.workspace).live
    if not (before := run.logical_date) or (live and live.day >= log_day(context, spec.logs)):
        return None
    waits, count = Waits(pipeline.workspace), partial(context["ti"].get_dr_count, run.dag_id, states=["running"])
    without_logs = [each.airflow_run for each in waits.current() if each.needs == "logs"]
    for _ in range(DAYS_BEFORE):
        dates = [before := scheduled_before(spec, before)]
        if count(logical_dates=dates) and not (without_logs and count(logical_dates=dates, run_ids=without_logs)):
            # The first wait is short, since that run may have started with this one and not yet looked for its logs.
            own, theirs = waits.of(run.run_id), period_before(before, spec.logs.timezone, spec.logs.hourly)
            wake = time.time() + (_longest_sleep(spec) if own and own.needs != "logs" else 4 * SHORTEST_WAIT)
            _announce(pipeline, context, "day before", f"the run for {theirs}, whose model it goes on from, has ended")
            return EarlierRunTrigger(seconds_between_looks(spec), wake, dag=run.dag_id, logical_date=before.isoformat())
    return None


def _take_turn(pipeline: Pipeline, context: Context) -> BaseTrigger | None:
    run, waits, count = context["dag_run"], Waits(pipeline.workspace), context["ti"].get_dr_count
    if (holder := waits.holder) == run.run_id:
        return None

    def is_running(other: str | None) -> bool:
        return bool(other and other != run.run_id and count(run.dag_id, run_ids=[other], states=["running"]))

    line = [each for each in waits.current() if each.needs == "turn" and is_running(each.airflow_run)]
    day = log_day(context, pipeline.spec.logs)
    later = [each.day for each in line if each.is_unattended and (each.day, each.asked) > (day, run.run_after)]
    if later and run.run_type in UNATTENDED:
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
    explanation = _announce(pipeline, context, "turn", f"{whose}, because a pipeline learns one period at a time")
    if ahead and (deadline := deadline_for(pipeline, context)):
        warn_if_held_up(pipeline.settings, pipeline.spec, deadline, explanation)
    wake = time.time() + (_longest_sleep(pipeline.spec) if ahead else SHORTEST_WAIT)
    return EarlierRunTrigger(SHORTEST_WAIT, wake, dag=run.dag_id, run=ahead[0] if ahead else run.run_id)


def _longest_sleep(spec: Spec) -> float:
    """The run ahead may be cleared, and then wait for its logs without ever ending."""
    return max(spec.schedule.window_length.total_seconds() / LOOKS_A_WINDOW, SHORTEST_WAIT)


def _announce(pipeline: Pipeline, context: Context, needs: Literal["turn", "day before"], until: str) -> str:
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
    return explanation
