"""Declares the parameters of a DAG run, and works out which day of logs it reads and when it is due."""

from airflow.sdk import Context, Param
from airflow.sdk.exceptions import AirflowFailException

from freshrank.errors import InputError
from freshrank.periods import Period, check_kind, parse_period, period_before
from freshrank.pipelines import Pipeline
from freshrank.spec.logs import Logs
from freshrank.state.schedule import Deadline

PARAMS = {
    "day": Param(
        None,
        type=["null", "string"],
        title="Day of logs",
        description=(
            "YYYY-MM-DD, or YYYY-MM-DDTHH for hourly logs. If it is empty, the run learns the day BEFORE its own date. "
            "Leave it empty in a backfill, or use Learn days on the Models page, which takes the days of the logs."
        ),
    ),
    "full_retrain": Param(False, type="boolean", title="Full retrain", description="Start from nothing."),
    "attended": Param(
        False,
        type="boolean",
        title="Attended",
        description="Take the logs as they are, even if incomplete, and do not retry.",
    ),
}
# A backfill may reuse a scheduled run and keep its id, so only the type tells them apart.
UNATTENDED = ("scheduled", "asset_triggered")
# In seconds. Airflow can fail a task that resumes before its executor has reported the deferral.
SHORTEST_WAIT = 8.0


def log_day(context: Context, logs: Logs) -> Period:
    """Return the period that this run learns, however it was started. `ds` and the data interval vary with that."""
    if given := context["params"].get("day"):
        try:
            return check_kind(parse_period(given.strip()), logs.hourly)
        except InputError as error:
            raise AirflowFailException(f"{error} Trigger the DAG again.") from None
    run = context["dag_run"]
    if told := [event.extra["day"] for event in run.consumed_asset_events if "day" in event.extra]:
        return max(check_kind(parse_period(str(day)), logs.hourly) for day in told)
    return period_before(run.logical_date or run.run_after, logs.timezone, logs.hourly)


def is_attended(context: Context) -> bool:
    return bool(context["params"].get("attended"))


def deadline_for(pipeline: Pipeline, context: Context) -> Deadline | None:
    run, spec = context["dag_run"], pipeline.spec
    if run.run_type not in UNATTENDED:
        return None
    due = run.run_after + spec.schedule.window_length
    return Deadline(day=log_day(context, spec.logs), scheduled=run.run_after, due=due, airflow_run=run.run_id)
