"""The task that runs a stage in a subprocess or in pods. It passes on only the name of what the stage published."""

from typing import Any

from airflow.sdk import Context

from freshrank.lifecycle.versions import BY_THE_CANARY
from freshrank.operations.window import never_failing, warn_if_at_risk
from freshrank.pipelines import Pipeline
from freshrank.stages.commands import Ending
from freshrank.stages.declarations import CHECKED_DATASET, GRAPH, MODEL, MONITORED_DATASET, RELEASE
from freshrank.state.attempts import Attempt
from freshrank_airflow import assets
from freshrank_airflow.execution.attempts import attempt_stage, finish_attempt, pull_inputs, stage_command
from freshrank_airflow.execution.commands import CommandOperator
from freshrank_airflow.monitoring.task_links import MlflowRunLink, ReportLink
from freshrank_airflow.run_params import deadline_for


class StageOperator(CommandOperator):
    """Runs the declared stage that has the task's name."""

    source: str | None = None

    def __init__(self, *, task_id: str, pipeline: Pipeline, **kwargs: Any) -> None:
        outlets = {
            CHECKED_DATASET: assets.features,
            MONITORED_DATASET: assets.model_if_live,
            RELEASE: assets.model_if_live,
        }
        if outlet := outlets.get(GRAPH[task_id].output):
            kwargs["outlets"] = [outlet(pipeline.spec)]
        super().__init__(task_id=task_id, pipeline=pipeline, **kwargs)
        self.ends_with_its_pods = GRAPH[task_id].output == MODEL
        if "success" in GRAPH[task_id].reports_on:
            self.operator_extra_links = (MlflowRunLink(), ReportLink())

    def execute(self, context: Context) -> str | None:
        return self.run_stage(context)

    def run_stage(self, context: Context) -> str | None:
        stage, settings = GRAPH[self.task_id], self.pipeline.settings
        inputs = pull_inputs(stage, context)
        self.source = next(iter(inputs.values()), None)
        engine = "indexed-job" if settings.pods and "gpu" in stage.needs and settings.train_hosts > 1 else None

        def work(attempt: Attempt) -> None:
            command = stage_command(self.pipeline, context, attempt, inputs, engine)
            if settings.pods and self.ends_with_its_pods:  # Training publishes under the name of the run it is given.
                context["ti"].xcom_push("return_value", self.source)
            self.launch(context, command, attempt=attempt.key).require_success()

        return self._announced(context, attempt_stage(self.pipeline, stage.name, context, self.source, work))

    def resume(self, context: Context, event: dict[str, Any], attempt: str = "") -> str | None:
        begun = self.pipeline.workspace.documents.require(Attempt, attempt)
        self.source = begun.source
        ending = Ending(exit_code=0) if begun.published else Ending(**event)  # Its Job may have been cleared away.
        published = finish_attempt(self.pipeline, context, begun, lambda _: ending.require_success())
        return None if self.ends_with_its_pods else self._announced(context, published)

    def _announced(self, context: Context, published: str | None) -> str | None:
        stage = GRAPH[self.task_id]
        if stage.output == CHECKED_DATASET:
            assets.tell_of_features(self.pipeline, context, published or "")
        elif stage.output == MONITORED_DATASET:
            assets.tell_if_live(self.pipeline, context, by=BY_THE_CANARY)
        elif stage.output == RELEASE:
            assets.tell_if_live(self.pipeline, context, published)
            assets.tell_if_held(self.pipeline, context, published)
        # A stage may wait long for a GPU, so its forecast is checked before it starts to wait.
        for following in (each for each in GRAPH.downstream(stage.name) if "gpu" in each.needs):
            with never_failing():
                if deadline := deadline_for(self.pipeline, context):
                    warn_if_at_risk(self.pipeline.settings, self.pipeline.spec, deadline, following.name, published)
        return published
