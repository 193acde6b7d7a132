"""The first task of a retraining DAG, which waits for the day's logs for as long as the window."""

import math
import time
from datetime import UTC, datetime
from typing import Any

from airflow.sdk import BaseSensorOperator, Context
from airflow.sdk.exceptions import AirflowFailException
from airflow.triggers.base import BaseTrigger

from freshrank.errors import InputError, PermanentError
from freshrank.logs.sources import day_folder, has_arrived, has_begun, list_day, require_day
from freshrank.operations.schedule import scheduled_before
from freshrank.operations.window import never_arrived, never_failing, note_waiting, seconds_between_looks
from freshrank.periods import Period
from freshrank.pipelines import Pipeline, record_catalog
from freshrank.state.attempts import Attempt
from freshrank.state.releases import ReleaseLog
from freshrank.storage.location import Remote
from freshrank_airflow.execution.attempts import attempt_stage
from freshrank_airflow.execution.operators import StageOperator
from freshrank_airflow.execution.triggers import EarlierRunTrigger, LogsTrigger
from freshrank_airflow.run_params import deadline_for, is_attended, log_day

# The task looks for itself so many times in a window, in case the triggerer does not see the logs.
LOOKS_A_WINDOW = 10


class LogsSensor(BaseSensorOperator):
    def __init__(self, *, pipeline: Pipeline, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.pipeline = pipeline

    def execute(self, context: Context) -> None:
        _record_specs(self.pipeline, context)
        self.look(context)

    def look(self, context: Context, event: object = None) -> None:
        if trigger := self._waits_for(context):
            self.defer(trigger=trigger, method_name="look")

    def poke(self, context: Context) -> bool:
        return self._waits_for(context) is None

    def _waits_for(self, context: Context) -> BaseTrigger | None:
        spec, now = self.pipeline.spec, datetime.now(UTC)
        day, window = log_day(context, spec.logs), spec.schedule.window_length
        if not has_begun(spec.logs, day):  # It would wait for the whole window, to no purpose.
            attempt_stage(self.pipeline, self.task_id, context, None, lambda _: require_day(spec.logs, day).path)
        arrived = is_attended(context) or (self._is_marked(context, day) and has_arrived(spec.logs, day, now))
        deadline = deadline_for(self.pipeline, context)
        until_late = note_waiting(self.pipeline.settings, spec, deadline, arrived) if deadline else math.inf
        if not arrived:
            self.log.info("Waiting for %s", list_day(spec.logs, day).path)
            if (left := ((context["dag_run"].start_date or now) + window - now).total_seconds()) < 0:
                attempt_stage(self.pipeline, "wait", context, None, self._give_up)
            wake = time.time() + min(left, until_late, window.total_seconds() / LOOKS_A_WINDOW)
            return LogsTrigger(seconds_between_looks(spec), wake, logs=spec.logs.model_dump_json(), day=day)
        if trigger := _running_day_before(self, context):
            return trigger
        attempt_stage(self.pipeline, "wait", context, None, lambda _: require_day(spec.logs, day).path)
        return None

    def _is_marked(self, context: Context, day: Period) -> bool:
        """With a WebHDFS connection, a day on HDFS needs its `_SUCCESS`, however long it has been quiet."""
        logs, connection = self.pipeline.spec.logs, self.pipeline.settings.webhdfs_conn_id
        folder = day_folder(logs, day) if connection and logs.in_day_files else None
        if not (isinstance(folder, Remote) and folder.scheme == "hdfs") or list_day(logs, day).snapshot:
            return True
        try:
            from airflow.providers.apache.hdfs.sensors.web_hdfs import WebHdfsSensor
        except ImportError:
            raise PermanentError(
                "FRESHRANK_WEBHDFS_CONN_ID needs Airflow's provider. Install freshrank[hdfs]."
            ) from None
        folders = folder.matches()
        if any(each in each.files() for each in folders):
            raise InputError(f"{folder} is a file, so it can hold no _SUCCESS. Unset FRESHRANK_WEBHDFS_CONN_ID.")
        markers = ((each / "_SUCCESS").path for each in folders or [folder])
        sensors = (WebHdfsSensor(task_id=self.task_id, filepath=path, webhdfs_conn_id=connection) for path in markers)
        return all(sensor.poke(context) for sensor in sensors)

    def _give_up(self, attempt: Attempt) -> None:
        raise never_arrived(self.pipeline.spec, attempt.day)


class LogsPodOperator(StageOperator):
    """Waits in one small pod, so that Airflow needs no access to the logs."""

    def execute(self, context: Context) -> str | None:
        if self.pipeline.settings.webhdfs_conn_id:
            raise AirflowFailException("Pods cannot use Airflow's WebHDFS sensor. Unset FRESHRANK_WEBHDFS_CONN_ID.")
        _record_specs(self.pipeline, context)
        if deadline := deadline_for(self.pipeline, context):
            deadline.record(self.pipeline.workspace)
        return self.look(context)

    def look(self, context: Context, event: object = None) -> str | None:
        if trigger := _running_day_before(self, context):
            self.defer(trigger=trigger, method_name="look")
        return self.run_stage(context)


def _record_specs(pipeline: Pipeline, context: Context) -> None:
    if not is_attended(context):  # `freshrank run` knows only its own spec.
        with never_failing():
            record_catalog(pipeline.settings)


def _running_day_before(task: LogsSensor | LogsPodOperator, context: Context) -> BaseTrigger | None:
    """If a backfill's previous day is still running, this one must wait for it, to face the right baseline."""
    run, spec, live = context["dag_run"], task.pipeline.spec, ReleaseLog(task.pipeline.workspace).live
    if run.run_type != "backfill" or not run.logical_date or (live and live.day >= log_day(context, spec.logs)):
        return None
    before = scheduled_before(spec, run.logical_date)
    if not context["ti"].get_dr_count(run.dag_id, logical_dates=[before], states=["running"]):
        return None
    task.log.info("Waiting for the run before this one, whose model this one goes on from")
    wake = time.time() + spec.schedule.window_length.total_seconds()
    return EarlierRunTrigger(seconds_between_looks(spec), wake, dag=run.dag_id, logical_date=before.isoformat())
