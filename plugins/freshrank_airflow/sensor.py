"""The first task of a retraining DAG. It waits for the logs, for up to the window, and then for its turn."""

import math
import time
from datetime import UTC, datetime
from typing import Any

from airflow.sdk import BaseSensorOperator, Context
from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException
from airflow.triggers.base import BaseTrigger

from freshrank.errors import InputError, PermanentError
from freshrank.logs.lister import period_part
from freshrank.logs.source import Source
from freshrank.operations.window import (
    announce_wait,
    is_before_its_time,
    never_arrived,
    never_failing,
    note_waiting,
    seconds_between_looks,
)
from freshrank.periods import Period
from freshrank.pipelines import Pipeline, record_catalog
from freshrank.state.journal import Attempt
from freshrank.storage.location import Remote
from freshrank_airflow.operators import StageOperator, attempt_stage
from freshrank_airflow.run_params import SHORTEST_WAIT, deadline_for, is_attended, log_day
from freshrank_airflow.triggers import LOOKS_A_WINDOW, LogsTrigger
from freshrank_airflow.turns import before_working


class LogsSensor(BaseSensorOperator):
    takes_turns = True

    def __init__(self, *, pipeline: Pipeline, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.pipeline = pipeline

    def execute(self, context: Context) -> None:
        _begin(self.pipeline, context)
        self.look(context)

    def look(self, context: Context, event: object = None) -> None:
        if trigger := self._waits_for(context):
            self.defer(trigger=trigger, method_name="look")

    def poke(self, context: Context) -> bool:
        return self._waits_for(context) is None

    def _waits_for(self, context: Context) -> BaseTrigger | None:
        spec, source, now = self.pipeline.spec, Source(self.pipeline.spec.logs), datetime.now(UTC)
        day, window = log_day(context, spec.logs), spec.schedule.window_length
        if not source.has_begun(day):  # It would wait for the whole window, to no purpose.
            attempt_stage(self.pipeline, self.task_id, context, None, lambda _: source.require(day).path)
        arrived = is_attended(context) or (self._is_marked(context, source, day) and source.has_arrived(day, now))
        deadline = deadline_for(self.pipeline, context)
        until_late = note_waiting(self.pipeline.settings, spec, deadline, arrived) if deadline else math.inf
        if not arrived:
            give_up = (context["dag_run"].start_date or now) + window
            if (left := (give_up - now).total_seconds()) < 0:
                attempt_stage(self.pipeline, "wait", context, None, self._give_up)
            self.log.info("%s", announce_wait(self.pipeline.workspace, spec, day, give_up, context["dag_run"].run_id))
            wake = time.time() + max(min(left, until_late, window.total_seconds() / LOOKS_A_WINDOW), SHORTEST_WAIT)
            return LogsTrigger(seconds_between_looks(spec), wake, logs=spec.logs.model_dump_json(), day=day)
        if self.takes_turns and (trigger := before_working(self.pipeline, context)):
            return trigger
        attempt_stage(self.pipeline, "wait", context, None, lambda _: source.require(day).path)
        return None

    def _is_marked(self, context: Context, source: Source, day: Period) -> bool:
        """With a WebHDFS connection, a day on HDFS needs its `_SUCCESS`, however long it has been quiet."""
        logs, connection = source.logs, self.pipeline.settings.webhdfs_conn_id
        if not (connection and logs.in_day_files and logs.path.startswith("hdfs://")) or source.listing(day).table:
            return True
        try:
            from airflow.providers.apache.hdfs.sensors.web_hdfs import WebHdfsSensor
        except ImportError:
            raise PermanentError(
                "FRESHRANK_WEBHDFS_CONN_ID needs Airflow's provider. Install freshrank[hdfs]."
            ) from None
        folders = [root for root in source.lister.roots(period_part(logs.path), day) if isinstance(root, Remote)]
        if file := next((folder for folder in folders if folder in folder.files()), None):
            raise InputError(f"{file} is a file, so it can hold no _SUCCESS. Unset FRESHRANK_WEBHDFS_CONN_ID.")
        markers = ((folder / "_SUCCESS").path for folder in folders)
        sensors = (WebHdfsSensor(task_id=self.task_id, filepath=path, webhdfs_conn_id=connection) for path in markers)
        return bool(folders) and all(sensor.poke(context) for sensor in sensors)

    def _give_up(self, attempt: Attempt) -> None:
        raise never_arrived(self.pipeline.spec, attempt.day)


class LogsPodOperator(StageOperator):
    """Waits in one small pod, so that Airflow needs no access to the logs."""

    def execute(self, context: Context) -> str | None:
        if self.pipeline.settings.webhdfs_conn_id:
            raise AirflowFailException("Pods cannot use Airflow's WebHDFS sensor. Unset FRESHRANK_WEBHDFS_CONN_ID.")
        _begin(self.pipeline, context)
        if deadline := deadline_for(self.pipeline, context):
            deadline.record(self.pipeline.workspace)
        return self.run_stage(context)

    def resume(self, context: Context, event: dict[str, Any], attempt: str = "") -> str | None:
        return self.await_turn(context, published=super().resume(context, event, attempt))

    def await_turn(self, context: Context, event: object = None, published: str | None = None) -> str | None:
        if trigger := before_working(self.pipeline, context):
            self.defer(trigger=trigger, method_name="await_turn", kwargs={"published": published})
        return published


def _begin(pipeline: Pipeline, context: Context) -> None:
    if not is_attended(context):  # `freshrank run` knows only its own spec.
        with never_failing():
            record_catalog(pipeline.settings)
    run, window = context["dag_run"], pipeline.spec.schedule.window_length
    started = run.start_date or datetime.now(UTC)
    if run.run_type == "scheduled" and is_before_its_time(pipeline.workspace, run.run_after, started, window):
        raise AirflowSkipException(
            f"This run is skipped, because the DAG was first switched on after its time. The next one is on schedule. "
            f"To learn {log_day(context, pipeline.spec.logs)} now, trigger the DAG."
        )
