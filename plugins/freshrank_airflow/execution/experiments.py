"""The form and the tasks of the DAG that compares variants or tunes a spec."""

from pathlib import Path
from typing import Any

from airflow.sdk import BaseOperator, Context, Param
from airflow.sdk.exceptions import AirflowFailException

from freshrank.errors import InputError
from freshrank.logs.input_files import InputFiles
from freshrank.pipelines import Pipeline
from freshrank.state.experiments import DESCRIPTION, Experiment
from freshrank_airflow.execution.process import ProcessOperator
from freshrank_airflow.execution.spark_submit import SparkOperator

STEPS = "freshrank_jobs.experiments.steps"
PLAN = "plan"
_DAY = r"^\d{4}-\d\d-\d\d(T\d\d)?$"
FORM = {
    "action": Param("compare", enum=["compare", "tune"], title="Action"),
    "first_day": Param(type="string", pattern=_DAY, title="First day", description="The first to score: 2026-03-01."),
    "last_day": Param(type="string", pattern=_DAY, title="Last day"),
    "changes": Param(
        None,
        type=["null", "array"],
        items={"type": "string"},
        title="Changes",
        description="To compare: one variant a line, such as model.kind=dcn_v2.",
    ),
    "trials": Param(20, type="integer", minimum=1, maximum=1000, title="Trials", description="To tune."),
}


class PlanExperimentOperator(BaseOperator):
    """Returns the number of each replay, for which a task is then mapped."""

    def __init__(self, *, pipeline: Pipeline, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.pipeline = pipeline

    def execute(self, context: Context) -> list[int]:
        action, first, last, changes, trials = (context["params"][name] for name in FORM)
        try:
            if action == "tune":
                experiment = Experiment.search(self.pipeline.file, trials, first, last)
            else:
                experiment = Experiment.comparison([self.pipeline.file], changes or [], first, last)
            experiment.require_logs()
        except InputError as error:
            raise AirflowFailException(str(error)) from None
        context["ti"].xcom_push("folder", str(experiment.begin(self.pipeline.settings)))
        return list(range(experiment.replays))


class ExtractExperimentOperator(SparkOperator):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(module=STEPS, **kwargs)

    def execute(self, context: Context) -> None:
        experiment = Experiment.read(Path(_folder(context)) / DESCRIPTION)
        self.submit(context, ["extract", _folder(context)], InputFiles.find(experiment.spec, experiment.days[-1]).size)


class ReplayOperator(ProcessOperator):
    def __init__(self, *, number: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.number = number

    def execute(self, context: Context) -> None:
        self.run_module(STEPS, ["replay", _folder(context), str(self.number)])


class ConcludeOperator(ProcessOperator):
    def execute(self, context: Context) -> None:
        self.run_module(STEPS, ["conclude", _folder(context)])


def _folder(context: Context) -> str:
    return str(context["ti"].xcom_pull(task_ids=PLAN, key="folder"))
