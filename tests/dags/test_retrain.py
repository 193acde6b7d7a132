import runpy
from dataclasses import replace
from datetime import UTC, date, datetime
from types import SimpleNamespace

import pytest
from airflow.providers.apache.spark.operators.spark_submit import SparkSubmitOperator
from airflow.sdk import Asset
from airflow.sdk.exceptions import AirflowException, AirflowFailException
from airflow.serialization.serialized_objects import DagSerialization

from freshrank.errors import InputError
from freshrank.pipelines import find_pipelines
from freshrank.settings import load_settings, shipped
from freshrank.spec.logs import Logs
from freshrank.stages import JOBS, MODEL, RETRAINING, Artifact, Stage, StageGraph
from freshrank.state.journal import history
from freshrank.state.workspace import open_workspace
from freshrank_airflow import retraining_dags
from freshrank_airflow.assets import trigger
from freshrank_airflow.operators import attempt_stage
from freshrank_airflow.run_params import log_day
from tests.builders import make_spec
from tests.dags.contexts import SPEC, context

ZONE = "America/New_York"
LOGS = Logs(path="/{day}", timezone=ZONE)


def test_the_tasks_form_one_chain(dag):
    order = ["wait", "extract", "check", "monitor", "plan", "train", "evaluate", "gate", "register", "deploy"]
    assert [task.task_id for task in dag.topological_sort()] == order
    assert all(dag.get_task(b).upstream_task_ids == {a} for a, b in zip(order, order[1:], strict=False))  # noqa: RUF007
    assert isinstance(dag.get_task("extract"), SparkSubmitOperator)


def test_only_training_takes_a_gpu(dag):
    placed = {t.task_id: (t.pool, t.queue, t.executor_config) for t in dag.tasks if t.pool != "default_pool"}
    assert placed == {"train": ("gpu", "a100", {"gpus": 1})}


def test_with_several_workers_evaluation_is_placed_as_training_is(dag, monkeypatch):
    monkeypatch.setenv("FRESHRANK_TRAIN_WORKERS", "4")
    (dag,) = retraining_dags()
    placed = {t.task_id: (t.pool, t.pool_slots, t.queue) for t in dag.tasks if t.pool != "default_pool"}
    assert placed == dict.fromkeys(["train", "evaluate"], ("gpu", 4, "a100"))


@pytest.mark.parametrize("first", [date(2026, 3, 6), date(2026, 10, 30)], ids=["clocks go on", "clocks go back"])
def test_scheduled_backfilled_and_manual_runs_read_the_same_day(dag, first):
    import pendulum

    start = pendulum.datetime(first.year, first.month, first.day, tz=ZONE)
    scheduler_dag = DagSerialization.deserialize_dag(DagSerialization.serialize_dag(dag))
    # Airflow makes both scheduled and backfill runs from these.
    runs = list(scheduler_dag.iter_dagrun_infos_between(start.add(days=1), start.add(days=6)))
    days = [log_day(context(run.logical_date, run.run_after), LOGS) for run in runs]
    assert sorted(set(days)) == [start.add(days=offset).to_date_string() for offset in range(5)]
    much_later = datetime(2030, 1, 1, tzinfo=UTC)
    for run, day in zip(runs, days, strict=True):
        assert log_day(context(run.logical_date, much_later), LOGS) == day
        assert log_day(context(None, run.run_after), LOGS) == day
        assert log_day(context(much_later, much_later, day=str(day)), LOGS) == day
        assert log_day(context(None, run.run_after, events=[{}]), LOGS) == day
        assert log_day(context(None, much_later, events=[{"day": day}, {"day": "2001-01-01"}, {}]), LOGS) == day


def test_hourly_logs_get_an_hourly_schedule_that_reads_the_hour_before(dag, tmp_path):
    (tmp_path / "shop.yaml").write_text(SPEC.replace("{day}", "{day}/{hour}").partition("schedule")[0])
    (pipeline,), _ = find_pipelines(load_settings())
    assert pipeline.spec.cron == "10 * * * *"
    # Clocks go on at 07:00 UTC, so there is no 02:00 that day.
    read = [log_day(context(datetime(2026, 3, 8, hour, 10, tzinfo=UTC)), pipeline.spec.logs) for hour in (5, 7, 8)]
    assert read == ["2026-03-07T23", "2026-03-08T01", "2026-03-08T03"]


def test_the_sensor_waits_for_late_logs_unless_someone_is_watching(dag, tmp_path):
    sensor = dag.get_task("wait")
    assert sensor.poke(context(day="2020-01-01")) is False
    with pytest.raises(AirflowFailException, match="no logs for 2020-01-01"):
        sensor.poke(context(day="2020-01-01", attended=True))
    (tmp_path / "logs/2020-01-01.csv").mkdir(parents=True)
    for name in ("part", "_SUCCESS"):
        (tmp_path / "logs/2020-01-01.csv" / name).write_text("x")
    assert sensor.poke(context(day="2020-01-01")) is True


def test_a_missing_spark_connection_is_not_taken_for_yarn(dag, tmp_path, monkeypatch):
    monkeypatch.setattr("airflow.sdk.execution_time.supervisor.ensure_secrets_backend_loaded", list)
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs/2020-01-01.csv").write_text("x")
    with pytest.raises(AirflowFailException, match="no connection 'cluster'"):
        dag.get_task("extract").execute(context(day="2020-01-01"))


def test_a_stage_that_dies_without_a_word_is_recorded_and_retried(dag):
    def killed(_):
        raise ChildProcessError("it was killed by signal 9.")

    pipeline = dag.get_task("train").pipeline
    with pytest.raises(AirflowException, match="train stage ended early") as caught:
        attempt_stage(pipeline, "train", context(day="2020-01-01"), "some-run", killed)
    assert not isinstance(caught.value, AirflowFailException)
    (run,) = history(open_workspace(pipeline.settings, "shop"))
    assert (run.outcome, run.reason) == ("failed", "The train stage ended early: it was killed by signal 9.")


def test_a_broken_or_repeated_spec_does_not_hide_the_others(dag, tmp_path):
    (tmp_path / "broken.yaml").write_text("name: [")
    (tmp_path / "twin.yml").write_text(SPEC)
    assert [pipeline.file.name for pipeline in find_pipelines(load_settings())[0]] == ["shop.yaml"]
    with pytest.raises(InputError, match=r"(?s)broken.yaml.*twin.yml: the name 'shop' is taken"):
        runpy.run_path(str(shipped("dags") / "broken_specs.py"))


def test_an_asset_takes_the_place_of_the_cron():
    spec = make_spec(schedule={"asset": "clicks", "asset_uri": "s3://logs/clicks"})
    assert trigger(spec) == [Asset(name="clicks", uri="s3://logs/clicks")]
    for schedule, remedy in (({"asset": "a", "cron": "0 1 * * *"}, "keep one"), ({"asset_uri": "a"}, "asset's name")):
        with pytest.raises(ValueError, match=remedy):
            make_spec(schedule=schedule)


def test_a_day_that_has_not_begun_fails_at_once(dag):
    with pytest.raises(AirflowFailException, match="2062-01-04 has not begun"):
        dag.get_task("wait").poke(context(day="2062-01-04"))


def test_a_declared_stage_becomes_a_task_and_one_that_fans_in_gets_each_input(dag, monkeypatch):
    insight = Artifact("insight", "run")
    explain = Stage("explain", "", "explaining", inputs=(MODEL,), output=insight, triage=(("no insight", "think"),))
    stages = [replace(each, inputs=(*each.inputs, insight)) if each.name == "register" else each for each in RETRAINING]
    graph = StageGraph("retrain", *stages[:6], explain, *stages[6:])
    monkeypatch.setattr("freshrank_airflow.factories.RETRAINING", graph)
    monkeypatch.setitem(JOBS, graph.job, graph)
    (wider,) = retraining_dags()
    assert wider.get_task("explain").upstream_task_ids == {"train"}
    assert wider.get_task("register").upstream_task_ids == {"explain", "gate"}
    assert "| `explain` | no insight | think |" in wider.doc_md
    pulled = wider.get_task("register").inputs(
        {"ti": SimpleNamespace(xcom_pull=lambda task_ids, key: f"from {task_ids}")}
    )
    assert list(pulled.values()) == ["from train", "from evaluate", "from gate", "from explain"]


def test_a_day_that_does_not_exist_is_not_retried(dag):
    with pytest.raises(AirflowFailException, match="'2026-22-12' is not a day"):
        dag.get_task("wait").poke(context(day="2026-22-12"))
