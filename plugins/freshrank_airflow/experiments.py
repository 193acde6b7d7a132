"""The form of the DAG that compares variants or tunes a spec, and the tasks that read it."""

from typing import Any

from airflow.sdk import BaseOperator, Context, Param
from airflow.sdk.exceptions import AirflowFailException

from freshrank.commands import CLI, SPEC, Command
from freshrank.errors import InputError
from freshrank.pipelines import Pipeline
from freshrank.stages import FOLDER
from freshrank.state.experiments import Experiment
from freshrank_airflow.operators import CommandOperator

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
        context["ti"].xcom_push(FOLDER.name, str(experiment.begin(self.pipeline.settings)))
        return list(range(experiment.replays))


class ExperimentPodOperator(CommandOperator):
    """Runs the whole experiment in one pod, because its stages share a folder."""

    ends_with_its_pods = True

    def command(self, context: Context) -> Command:
        action, first, last, changes, trials = (context["params"][name] for name in FORM)
        options = [f"--trials={trials}"] if action == "tune" else [f"--set={change}" for change in changes or ()]
        return Command(CLI, [action, SPEC, f"--from={first}", f"--to={last}", *options], "experiment")
