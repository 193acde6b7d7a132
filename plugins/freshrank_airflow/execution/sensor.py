"""The first task of a retraining DAG."""

from datetime import UTC, datetime, timedelta
from typing import Any

from airflow.sdk import BaseSensorOperator, Context

from freshrank.errors import InputError, PermanentError
from freshrank.logs.sources import day_folder, has_arrived, has_begun, list_day, require_day
from freshrank.operations.schedule import scheduled_before
from freshrank.periods import Period
from freshrank.pipelines import Pipeline
from freshrank.state.attempts import Attempt
from freshrank.state.releases import ReleaseLog
from freshrank.storage.location import Remote
from freshrank_airflow.execution.attempts import attempt_stage
from freshrank_airflow.monitoring.forecasts import deadline_for, note_waiting
from freshrank_airflow.run_params import is_attended, log_day


class LogsSensor(BaseSensorOperator):
    """Waits for the day's logs for as long as the window, without holding a worker while it does."""

    def __init__(self, *, pipeline: Pipeline, **kwargs: Any) -> None:
        interval = min(pipeline.spec.schedule.window_length / 10, timedelta(minutes=1))
        # Airflow's own timeout would also count the wait for a backfill's earlier days.
        super().__init__(mode="reschedule", poke_interval=interval, timeout=timedelta(days=7), **kwargs)
        self.pipeline = pipeline

    def poke(self, context: Context) -> bool:
        spec, now = self.pipeline.spec, datetime.now(UTC)
        day = log_day(context, spec.logs)
        if not has_begun(spec.logs, day):  # It would wait for the whole window, to no purpose.
            attempt_stage(self.pipeline, self.task_id, context, None, lambda _: require_day(spec.logs, day).path)
        arrived = is_attended(context) or (self._is_marked(context, day) and has_arrived(spec.logs, day, now))
        if deadline := deadline_for(self.pipeline, context):
            note_waiting(self.pipeline, deadline, arrived)
        if not arrived:
            self.log.info("Waiting for %s", list_day(spec.logs, day).path)
            if now - (context["dag_run"].start_date or now) > spec.schedule.window_length:
                attempt_stage(self.pipeline, "wait", context, None, self._give_up)
            return False
        if self._follows_a_running_day(context, day):
            self.log.info("Waiting for the run before this one, whose model this one goes on from")
            return False
        attempt_stage(self.pipeline, "wait", context, None, lambda _: require_day(spec.logs, day).path)
        return True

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

    def _follows_a_running_day(self, context: Context, day: Period) -> bool:
        """Say whether a backfill's previous day is still running. This one must wait, to face the right baseline."""
        run, live = context["dag_run"], ReleaseLog(self.pipeline.workspace).live
        if run.run_type != "backfill" or not run.logical_date or (live and live.day >= day):
            return False
        before = scheduled_before(self.pipeline.spec, run.logical_date)
        return context["ti"].get_dr_count(run.dag_id, logical_dates=[before], states=["running"]) > 0

    def _give_up(self, attempt: Attempt) -> None:
        path = list_day(self.pipeline.spec.logs, attempt.day).path
        raise InputError(f"The logs for {attempt.day} did not arrive at {path} in time. Clear this task once they do.")
