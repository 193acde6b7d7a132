"""`freshrank up` starts the local stack and prints its addresses."""

from collections.abc import Sequence
from pathlib import Path

from freshrank.clients.spark import require_java
from freshrank.errors import InputError
from freshrank.links import dag_id, mlflow_link
from freshrank.operations.alerts.delivery import targets
from freshrank.pipelines import find_pipelines, remember
from freshrank.settings import Settings
from freshrank_jobs.cli.console import progress, results
from freshrank_jobs.local.airflow import USER, LocalAirflow
from freshrank_jobs.local.stack import up
from freshrank_jobs.local.stack_record import Ports


def start_stack(settings: Settings, spec_files: Sequence[Path], ports: Ports) -> None:
    if spec_files and settings.pipelines != settings.home / "pipelines":
        raise InputError("FRESHRANK_PIPELINES says which specs get a DAG. Put these there, or unset it.")
    require_java()
    for target in targets(settings):
        target.check()
    for file in spec_files:
        remember(settings, file)
    stack = up(settings, ports, progress.print)
    settings = stack.fill_in(settings)
    pipelines, problems = find_pipelines(settings.model_copy(update={"pipelines": stack.pipelines}))
    for problem in problems:
        progress.print(f"This spec gets no DAG. {problem}", style="yellow")
    serving = settings.serving_url or stack.url("serving")
    password = LocalAirflow(settings, stack.pipelines).password
    lines = {
        "Airflow": f"{settings.airflow_url}  (user {USER}, password {password})",
        "Models": f"{settings.airflow_url}/plugin/freshrank",
        "MLflow": mlflow_link(settings, "/models"),
        "Serving": f"{serving.partition(',')[0]}/v1/models/NAME/labels/stable:predict",
        "DAGs": ", ".join(dag_id(each.spec.name) for each in pipelines) or "none yet; add one with `freshrank up SPEC`",
    }
    for name, text in lines.items():
        results.print(f"{name:<9}{text}")
    results.print(
        "A new DAG is paused: unpause it in Airflow to have it run on its schedule. `freshrank down` stops all."
    )
    if not targets(settings):
        results.print("Nobody will be paged, because FRESHRANK_ALERTS is not set.")
