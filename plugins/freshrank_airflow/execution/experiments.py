"""The form and the tasks of the DAG that compares variants or tunes a spec."""

from typing import Any

from airflow.sdk import BaseOperator, Context, Param
from airflow.sdk.exceptions import AirflowFailException

from freshrank.errors import InputError
from freshrank.pipelines import Pipeline
from freshrank.stages.commands import CLI, SPEC, Command
from freshrank.state.experiments import Experiment
from freshrank_airflow.execution.commands import CommandOperator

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


class ReplayOperator(CommandOperator):
    def __init__(self, *, number: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.number = number

    def command(self, context: Context) -> Command:
        return step_command(context, "replay", str(self.number))


class ConcludeOperator(CommandOperator):
    def command(self, context: Context) -> Command:
        return step_command(context, "conclude")


class ExperimentPodOperator(CommandOperator):
    """Runs the whole experiment in one pod, because its steps share a folder."""

    ends_with_its_pods = True

    def command(self, context: Context) -> Command:
        action, first, last, changes, trials = (context["params"][name] for name in FORM)
        options = [f"--trials={trials}"] if action == "tune" else [f"--set={change}" for change in changes or ()]
        return Command(CLI, [action, SPEC, f"--from={first}", f"--to={last}", *options], "experiment")


def step_command(context: Context, step: str, *more: str) -> Command:
    return Command(STEPS, [step, folder_of(context), *more], "experiment")


def folder_of(context: Context) -> str:
    return str(context["ti"].xcom_pull(task_ids=PLAN, key="folder"))
