"""What a DAG run can be told, and which day of logs it reads."""

from datetime import date

from airflow.sdk import Context, Param

from freshrank.days import day_before, parse_day

PARAMS = {
    "day": Param(
        None,
        type=["null", "string"],
        format="date",
        title="Day of logs",
        description="If left empty: the day before the logical date, or before today when there is none.",
    ),
    "attended": Param(
        False, type="boolean", title="Attended", description="Fail at once, without waiting for logs or retrying."
    ),
}


def log_day(context: Context, timezone: str) -> date:
    """The same for a scheduled, a backfilled and a manual run. `ds` and the data interval are not: never use them."""
    if given := context["params"].get("day"):
        return parse_day(given)
    run = context["dag_run"]
    return day_before(run.logical_date or run.run_after, timezone)


def is_attended(context: Context) -> bool:
    return bool(context["params"].get("attended"))
