"""The deadline that pages for a missed window. Airflow stores the paths of what is here, so they must not move."""

import asyncio
from contextlib import suppress
from datetime import datetime
from typing import Any

from airflow.sdk.definitions.callback import AsyncCallback
from airflow.sdk.definitions.deadline import BaseDeadlineReference, DeadlineAlert, deadline_reference

from freshrank.operations.incidents import STATE_ERRORS
from freshrank.operations.schedule import span
from freshrank.operations.window import is_before_its_time, report_window
from freshrank.periods import period_before
from freshrank.settings import load_settings
from freshrank.spec import Spec
from freshrank.state.schedule import Deadline, Waits, deadline_of_run
from freshrank.state.workspace import open_workspace
from freshrank_airflow.run_params import UNATTENDED


@deadline_reference()
class ScheduledTime(BaseDeadlineReference):
    """Starts the window at the scheduled time. Airflow's own references page during backfills, or break Clear."""

    required_kwargs = {"dag_id", "run_id"}

    def _evaluate_with(self, *, session: Any, dag_id: str, run_id: str) -> datetime | None:
        from airflow.models import DagRun

        kind, scheduled = session.query(DagRun.run_type, DagRun.run_after).filter_by(dag_id=dag_id, run_id=run_id).one()
        return scheduled if kind in UNATTENDED else None


def deadline_alert(spec: Spec) -> DeadlineAlert:
    # The callback gets what it needs of the spec, so that a spec that has since been broken cannot silence it.
    known = {"name": spec.name, "timezone": spec.logs.timezone, "hourly": spec.logs.hourly}
    return DeadlineAlert(ScheduledTime(), spec.schedule.window_length, AsyncCallback(page_missed, known), "window")


async def page_missed(context: dict[str, Any], name: str, timezone: str, hourly: bool) -> None:
    run = context["dag_run"]
    if run["state"] == "success" or run["run_type"] not in UNATTENDED:
        return
    settings, scheduled = load_settings(), datetime.fromisoformat(run["run_after"])

    def page() -> None:
        due, day = (
            datetime.fromisoformat(str(context["deadline"]["deadline_time"])),
            period_before(scheduled, timezone, hourly),
        )
        deadline = Deadline(day=day, scheduled=scheduled, due=due, airflow_run=run["dag_run_id"])
        stage, state, wait = "the run", "has not ended", None
        with suppress(*STATE_ERRORS):
            workspace = open_workspace(settings, name)
            made = datetime.fromisoformat(run.get("queued_at") or run["run_after"])
            if run["run_type"] == "scheduled" and is_before_its_time(workspace, scheduled, made, due - scheduled):
                return
            recorded = deadline_of_run(workspace, run["dag_run_id"])
            stage, begun = (deadline := recorded or deadline).stage(workspace)
            state = "is still going" if begun and recorded else "has not begun"
            wait = Waits(workspace).of(run["dag_run_id"]) if run["state"] == "running" else None
        state = "has failed" if run["state"] == "failed" else state
        cause = (
            f"The window of {span((due - scheduled).total_seconds())} ended at {due:%H:%M} UTC, and {stage} {state}."
        )
        cause += f" {wait.explanation}" if wait else ""
        report_window(settings, name, deadline, "window-missed", stage, cause)

    await asyncio.to_thread(page)
