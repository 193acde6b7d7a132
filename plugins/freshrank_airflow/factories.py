"""The functions that make freshrank's DAGs. Their tasks and order follow from the stages in `freshrank.stages`."""

from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

from airflow.sdk import DAG, BaseOperator, Context, CronTriggerTimetable, MultipleCronTriggerTimetable
from airflow.sdk.exceptions import AirflowSkipException

from freshrank import links
from freshrank.errors import InputError
from freshrank.operations.schedule import refresh_crons
from freshrank.operations.window import never_failing
from freshrank.pipelines import Pipeline, record_catalog, require_pipelines
from freshrank.settings import load_settings
from freshrank.stages import EXPERIMENT, HOUSEKEEPING, REFRESH, RETRAINING, Stage, StageGraph
from freshrank.state.releases import can_be_refreshed
from freshrank_airflow import assets, experiments, overrides
from freshrank_airflow.executor import may_use_spark, pool_options
from freshrank_airflow.failures import page_failure, pipeline_of, resolve_task_failure, warn_task_failed
from freshrank_airflow.operators import StageOperator
from freshrank_airflow.priority import DeadlineFirst
from freshrank_airflow.run_params import PARAMS
from freshrank_airflow.sensor import LogsPodOperator, LogsSensor
from freshrank_airflow.subprocesses import require_full_install
from freshrank_airflow.window import deadline_alert

# A spec or a folder of them, such as one beside the DAG file. None stands for FRESHRANK_PIPELINES.
Specs = Path | str | None
SHORT_TASK = timedelta(minutes=30)
# Any of them may wait for its logs, but they take turns to work.
RUNS_AT_ONCE = 16
# A search learns from the trials that have ended, so only a few run at once.
REPLAYS_AT_ONCE = 4

RETRAINING_NOTES = """
Learns one day of logs, and releases the model if it passes the gate. Whatever fails, the live model goes on serving.
The *Models* page gives the cause, and any task may be cleared: work that is done is not done twice.

To learn several past days, use *Learn days* on the Models page, which takes the days of the logs. Airflow's own backfill
form takes the times of runs instead, and each run learns the day before its time.
"""  # noqa: E501
REFRESH_NOTES = """
Puts a snapshot of the newest logs behind the live weights, without training. It is skipped while no model is live.
Whatever fails, the live model goes on serving with the snapshot that it has, and you are paged once that is stale.
"""
EXPERIMENT_NOTES = """
Trigger this DAG to replay past days with changes to the spec (`compare`), or to search for better settings (`tune`).
It touches nothing that is live. The log of `conclude` has the verdict, and MLflow's experiment `NAME.experiments` the report.

Each `replay` takes one slot of the `gpu` pool, and a waiting retraining goes first.
If a task is red, its log says why. Clear it, and the work that is done is not done twice.
"""  # noqa: E501
HOUSEKEEPING_NOTES = """
Each hour, for each pipeline: removes the records, checkpoints and models that are past their retention and no longer
needed, pages if the live model is stale, and sends the alerts that a target has not taken.

If a task is red, its log names what could not be read or removed. Training and serving go on meanwhile, but the disk
fills. The task is safe to clear.
"""
OVERRIDE_NOTES = """
Trigger this DAG to change the live model by hand. `rollback` puts back a version that was live before, and the next
run goes on from that one. `promote` puts any version live, whatever the gate said, once the servers have verified it.
`approve` puts the held version live, and `reject` takes it off the servers. `readmit` lets an excluded day back into training.
The *Models* page has buttons for these, which first show what will happen.

If the task is red, its log says why, and whether the change was made. `freshrank status SPEC` shows what is live.
A rollback or a promotion changes nothing, and fails, if the live version has changed since the form was sent.
"""  # noqa: E501
APPROVAL_NOTES = """
Runs whenever a version is held, and asks under *Required Actions* whether it may go live. A question that nobody
answers lapses after two periods, and one whose version is no longer held changes nothing.

If `decide` is red, its log says why, and it is safe to clear. `freshrank status SPEC` shows what is live and what is held.
"""  # noqa: E501


def retraining_dags(specs: Specs = None) -> list[DAG]:
    """Make the DAG `retrain_NAME` for each spec, and `refresh_NAME` for each that has `features.refresh`."""
    pipelines = _find(specs)[0]
    refreshed = (pipeline for pipeline in pipelines if pipeline.spec.features.refresh)
    return [*map(retraining_dag, pipelines), *map(_refresh_dag, refreshed)]


def override_dags(specs: Specs = None) -> list[DAG]:
    """Make the DAG `override_NAME` for each spec, and `approve_NAME` for each whose releases need approval."""
    pipelines = _find(specs)[0]
    approved = (pipeline for pipeline in pipelines if pipeline.spec.release.mode == "approve")
    return [*map(_override_dag, pipelines), *map(_approval_dag, approved)]


def experiment_dags(specs: Specs = None) -> list[DAG]:
    """Make the DAG `experiment_NAME` for each spec."""
    return [_experiment_dag(pipeline) for pipeline in _find(specs)[0]]


def housekeeping_dag(specs: Specs = None) -> DAG:
    """Make the DAG `freshrank_housekeeping`, which has a task for each spec."""
    schedule, (stage,) = CronTriggerTimetable("40 * * * *", timezone="UTC"), HOUSEKEEPING
    with _dag(links.HOUSEKEEPING, HOUSEKEEPING_NOTES, {"retries": 2}, schedule=schedule) as dag:
        for pipeline in _find(specs)[0]:
            hooks = {"pre_execute": _record_specs, "on_success_callback": resolve_task_failure}
            _task(pipeline, HOUSEKEEPING, stage, task_id=pipeline.spec.name, **hooks)
    return dag


def check_specs(specs: Specs = None) -> None:
    """Raise if any spec is broken, so that Airflow shows why among its import errors. Give it a DAG file of its own."""
    if problems := _find(specs)[1]:
        raise InputError("These specs have no DAG:\n" + "\n".join(problems))


def retraining_dag(pipeline: Pipeline) -> DAG:
    spec = pipeline.spec
    defaults = {
        "retries": 2,
        "execution_timeout": max(spec.schedule.window_length, SHORT_TASK),
        "on_failure_callback": page_failure,
        "weight_rule": f"{DeadlineFirst.__module__}.{DeadlineFirst.__name__}",
    }
    with _dag(
        links.dag_id(spec.name),
        RETRAINING_NOTES + _triage(RETRAINING),
        defaults,
        schedule=assets.trigger(spec),
        max_active_runs=RUNS_AT_ONCE,
        is_paused_upon_creation=None,
        params=PARAMS,
        deadline=[deadline_alert(spec)],
        on_failure_callback=page_failure,
    ) as dag:
        _connect(RETRAINING, [_task(pipeline, RETRAINING, stage) for stage in RETRAINING])
    return dag


def _refresh_dag(pipeline: Pipeline) -> DAG:
    spec, (snapshot, release) = pipeline.spec, REFRESH
    schedule = MultipleCronTriggerTimetable(*refresh_crons(spec), timezone=spec.logs.timezone)
    notes, defaults = REFRESH_NOTES + _triage(REFRESH), {"retries": 1, "execution_timeout": timedelta(hours=1)}
    with _dag(links.refresh_dag_id(spec.name), notes, defaults, schedule=schedule) as dag:
        first = _task(pipeline, REFRESH, snapshot, pre_execute=_skip_unless_refreshable)
        _connect(REFRESH, [first, _task(pipeline, REFRESH, release, on_success_callback=resolve_task_failure)])
    return dag


def _experiment_dag(pipeline: Pipeline) -> DAG:
    plan, extract, replay, conclude = EXPERIMENT
    defaults = {
        "retries": 1,
        "execution_timeout": timedelta(days=1),
        "weight_rule": "absolute",
        "priority_weight": -1000,
    }
    with _dag(f"experiment_{pipeline.spec.name}", EXPERIMENT_NOTES, defaults, params=experiments.FORM) as dag:
        on_a_gpu = pool_options(pipeline.settings, replay, 1) | {"pipeline": pipeline}
        if pipeline.settings.pods:
            experiments.ExperimentPodOperator(
                task_id=conclude.name, on_success_callback=resolve_task_failure, **on_a_gpu
            )
            return dag
        planned = experiments.PlanExperimentOperator(task_id=plan.name, pipeline=pipeline)
        named = {"task_id": replay.name, "job": EXPERIMENT.job, "stage_name": replay.name}
        replays = StageOperator.partial(max_active_tis_per_dag=REPLAYS_AT_ONCE, **named | on_a_gpu)
        last = _task(pipeline, EXPERIMENT, conclude, on_success_callback=resolve_task_failure)
        _connect(
            EXPERIMENT, [planned, _task(pipeline, EXPERIMENT, extract), replays.expand(number=planned.output), last]
        )
    return dag


def _override_dag(pipeline: Pipeline) -> DAG:
    # Someone is watching, and should see the cause at once.
    with _dag(links.override_dag_id(pipeline.spec.name), OVERRIDE_NOTES, {"retries": 0}, params=overrides.FORM) as dag:
        overrides.OverrideOperator(task_id="override", **_urgently(pipeline))
    return dag


def _approval_dag(pipeline: Pipeline) -> DAG:
    """It is apart from retraining, which must not wait for a person."""
    spec, patience = pipeline.spec, timedelta(hours=2 if pipeline.spec.logs.hourly else 48)
    with _dag(
        f"approve_{spec.name}", APPROVAL_NOTES, {}, schedule=[assets.challenger(spec)], max_active_runs=16
    ) as dag:
        ask = overrides.AskOperator(task_id="ask", pipeline=pipeline, response_timeout=patience, execution_timeout=None)
        ask.set_downstream(overrides.DecideOperator(task_id="decide", **_urgently(pipeline)))
    return dag


def _dag(name: str, notes: str, defaults: dict[str, Any], **options: Any) -> DAG:
    usual = {
        "retry_delay": timedelta(minutes=1),
        "execution_timeout": SHORT_TASK,
        "on_failure_callback": warn_task_failed,
    }
    options = {"max_active_runs": 1, "is_paused_upon_creation": False} | options
    return DAG(name, catchup=False, default_args=usual | defaults, doc_md=notes, tags={"freshrank"}, **options)


def _task(pipeline: Pipeline, graph: StageGraph, stage: Stage, **options: Any) -> BaseOperator:
    settings, is_retraining = pipeline.settings, graph.job == RETRAINING.job
    options = {"task_id": stage.name, "pipeline": pipeline, **options}
    options |= pool_options(settings, stage, settings.train_slots if is_retraining else 1)
    options |= {"execution_timeout": SHORT_TASK} if stage.is_short else {}
    if "logs" in stage.needs and not settings.pods:
        return LogsSensor(**options)
    operator: Callable[..., BaseOperator] = LogsPodOperator if "logs" in stage.needs else StageOperator
    if may_use_spark(settings, stage, is_retraining):
        from freshrank_airflow.spark import SparkStageOperator

        operator = SparkStageOperator
    return operator(job=graph.job, stage_name=stage.name, **options)


def _connect(graph: StageGraph, tasks: list[Any]) -> None:
    by_name = {task.task_id: task for task in tasks}
    for name, task in by_name.items():
        task.set_upstream([by_name[before.name] for before in graph.upstream(name)])


def _triage(graph: StageGraph) -> str:
    rows = (f"| `{stage.name}` | {cause} | {remedy} |\n" for stage in graph for cause, remedy in stage.triage)
    return "\n| red task | usual cause | what to do |\n|---|---|---|\n" + "".join(rows)


def _urgently(pipeline: Pipeline) -> dict[str, Any]:
    outlets = [assets.model_if_live(pipeline.spec)]
    return {
        "pipeline": pipeline,
        "priority_weight": 1000,
        "outlets": outlets,
        "on_success_callback": resolve_task_failure,
    }


def _skip_unless_refreshable(context: Context) -> None:
    if not can_be_refreshed(pipeline_of(context["task"]).workspace):
        raise AirflowSkipException("No model with counters, sequences or joined tables is live.")


def _record_specs(context: Context) -> None:
    with never_failing():  # On a full disk, nothing can be written until housekeeping has made room.
        record_catalog(pipeline_of(context["task"]).settings)


def _find(specs: Specs) -> tuple[list[Pipeline], list[str]]:
    """Return the pipelines, and what is wrong with the specs that give none."""
    settings = load_settings()
    if not settings.pods:
        require_full_install()
    return require_pipelines(settings.model_copy(update={"pipelines": Path(specs).resolve()}) if specs else settings)
