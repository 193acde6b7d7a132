"""The task that runs a stage in a subprocess. It passes on only the name of what the stage published."""

from typing import Any

from airflow.sdk import Context

from freshrank.lifecycle.versions import BY_THE_CANARY
from freshrank.pipelines import Pipeline
from freshrank.stages.declarations import CHECKED_DATASET, GRAPH, MONITORED_DATASET, RELEASE
from freshrank.state.attempts import Attempt
from freshrank_airflow import assets
from freshrank_airflow.execution.attempts import RUNNER, attempt_stage, pull_inputs, stage_arguments
from freshrank_airflow.execution.process import ProcessOperator
from freshrank_airflow.monitoring.forecasts import deadline_for, never_failing, warn_if_at_risk
from freshrank_airflow.monitoring.task_links import MlflowRunLink, ReportLink


class StageOperator(ProcessOperator):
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
        if "success" in GRAPH[task_id].reports_on:
            self.operator_extra_links = (MlflowRunLink(), ReportLink())

    def execute(self, context: Context) -> str | None:
        stage = GRAPH[self.task_id]
        inputs = pull_inputs(stage, context)
        self.source = next(iter(inputs.values()), None)

        def work(attempt: Attempt) -> None:
            self.run_module(RUNNER, stage_arguments(self.pipeline, context, attempt, inputs))

        published = attempt_stage(self.pipeline, stage.name, context, self.source, work)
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
                    warn_if_at_risk(self.pipeline, deadline, following.name, published)
        return published
