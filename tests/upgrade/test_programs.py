"""What users wrote against the release, run with today's code: DAG files, command lines and scripts."""

import json
import subprocess
import sys

import pytest

from freshrank.settings import Settings, shipped
from freshrank_jobs.local.airflow import LocalAirflow
from freshrank_jobs.local.services import recorded_stack
from freshrank_jobs.release.folder import model_server
from tests.receivers import Pager, serving

pytestmark = pytest.mark.state

COMMANDS = """
import json, typer.main
from freshrank_jobs.cli.main import app
print(json.dumps({
    f"{name} {parameter.opts}": [parameter.required, parameter.nargs, str(getattr(parameter, "is_flag", None))]
    for name, command in typer.main.get_command(app).commands.items() for parameter in command.params
} | {name: None for name in typer.main.get_command(app).commands}))
"""
DAGS = """
import json, sys
from airflow.dag_processing.dagbag import DagBag
bag = DagBag(sys.argv[1])
assert not bag.import_errors, bag.import_errors
print(json.dumps({
    f"{name}.{task.task_id}": [
        sorted(task.upstream_task_ids), task.pool, task.pool_slots, task.queue, task.retries,
        str(task.execution_timeout), str(task.outlets), sorted(task.params),
        sorted(link.name for link in task.operator_extra_links),
    ]
    for name, dag in bag.dags.items() for task in dag.tasks
}))
"""
RUN_DAG = """
import json, sys
from datetime import UTC, datetime
from airflow.dag_processing.dagbag import DagBag
from airflow.models.serialized_dag import SerializedDagModel

# What Airflow stored under the release names the priority strategy, the deadline's reference and its callback.
stored = SerializedDagModel.get("retrain_news").dag
assert type(stored.get_task("train").weight_rule).__name__ == "DeadlineFirst"
import pkgutil
for path in ("freshrank_airflow.window.ScheduledTime", "freshrank_airflow.window.page_missed"):
    found = pkgutil.resolve_name(path)
    assert f"{found.__module__}.{found.__name__}" == path

dags = DagBag(sys.argv[1]).dags
for name, conf in json.loads(sys.argv[2]).items():
    dags[name].deadline = None  # Airflow cannot test a DAG that has one.
    assert dags[name].test(logical_date=datetime.now(UTC), run_conf=conf).state == "success", name
"""


def python(*arguments, environment=None):
    return subprocess.check_output([sys.executable, "-P", *map(str, arguments)], env=environment, text=True)


def last_json(output):
    return json.loads(output.splitlines()[-1])


def test_every_released_command_and_option_but_worker_is_still_there(released_python, second_release_python):
    now = last_json(python("-c", COMMANDS))
    for release in (released_python, second_release_python):
        assert {name for name, form in last_json(release("-c", COMMANDS)).items() if now.get(name, "gone") != form} == {
            "worker"
        }


def test_the_second_releases_dag_files_give_the_tasks_that_it_had(old, second_release, second_release_python):
    environment = LocalAirflow(Settings(home=old.home), old.folder).environment
    then = last_json(second_release_python("-c", DAGS, second_release / "dags", **environment))
    now = last_json(python("-c", DAGS, second_release / "dags", environment=environment))
    assert len(then) == 32
    for name in ("news", "shop"):  # The form has gained fields.
        form = f"override_{name}.override"
        assert set(then[form].pop(-2)) <= set(now[form].pop(-2))
    assert now == then


def test_the_dags_retrain_roll_back_and_keep_house_in_the_released_home(old):
    with model_server(settings := Settings(home=old.home)) as url:
        environment = LocalAirflow(settings, old.news, url).environment
        runs = {
            "retrain_news": {"day": "2026-03-03", "attended": True},
            "override_news": {"reason": "why not"},
            "freshrank_housekeeping": {},
        }
        python("-c", RUN_DAG, shipped("dags"), json.dumps(runs), environment=environment)
    status = old.freshrank.status(old.news)
    assert [run["outcome"] for run in status["runs"]] == ["promoted", "promoted"]
    assert (status["live"]["version"], status["rolled_back"]) == (1, [2])


def test_the_released_command_lines_work_on_the_released_home(old, tmp_path):
    """`demo`, `serve` and `up` keep running, or take minutes. Other tests run them, with the same options."""
    freshrank, rows = old.freshrank, tmp_path / "rows.jsonl"
    rows.write_text(json.dumps({name: values[0] for name, values in old.request.items()}))
    assert json.loads(freshrank("predict", old.shop, rows).stdout)["click"] == old.scores["shop"]["4"][0]
    assert "version 4, of 2026-03-04, is live" in freshrank("status", old.shop).stdout
    assert (
        "version 2, of 2026-03-02, is live" in freshrank("rollback", old.shop, "--to=2", "--reason=a", "--by=b").stdout
    )
    assert "version 3, of 2026-03-03, is live" in freshrank("promote", old.shop, 3, "--reason=a", "--by=b").stdout
    assert (
        "Readmitted 2026-03-04"
        in freshrank("readmit", old.shop, "--day=2026-03-04", "--to=2026-03-06", "--reason=a").stdout
    )
    assert (
        "Excluded 2026-03-08"
        in freshrank("exclude", old.shop, "--day=2026-03-08", "--to=2026-03-09", "--reason=a").stdout
    )
    assert "4,000 kept" in freshrank("check", old.shop, "--day=2026-03-02").stdout
    assert "categorical: [" in freshrank("init", old.folder / "logs", "--label=_label_click").stdout
    assert "pooled" in freshrank("replay", old.news, "--from=2026-03-02", "--to=2026-03-03", "--full").stdout
    assert (
        "a full retrain was asked for"
        in freshrank("run", old.news, "--day=2026-03-03", "--to=2026-03-03", "--full").stdout
    )
    assert freshrank("simulate", tmp_path / "new", "--rows=10").stdout.endswith("pipeline.yaml\n")
    assert freshrank("down").stdout == "Nothing was up.\n"
    with serving(Pager(refusals=0)) as pager:
        freshrank("watchdog", "--test", FRESHRANK_ALERTS=pager.url)
        assert "airflow down" in freshrank("watchdog", f"--probe=http://127.0.0.1:{pager.server_port}", expect=1).stdout


def test_the_runner_takes_what_the_released_one_printed(old):
    dataset = max((old.home / "storage/shop/windows").glob("2026-03-04-*")).stem
    command = ["-m", "freshrank_jobs.stages.runner", "plan", old.shop, "--day=2026-03-04", f"--source={dataset}"]
    assert (
        python(*command, environment=old.freshrank.environment).strip()
        == json.loads(old.status["shop"])["runs"][3]["run"]
    )


def test_the_first_releases_record_of_a_stack_counts_as_stopped(tmp_path):
    ports = {"airflow": 1, "mlflow": 2, "serving": 3, "grpc": 4}
    services = {"scheduler": {"pid": 2**22 + 1, "boot": "earlier", "created": 1.0}}
    stack = {"format": 1, "ports": ports, "pipelines": "/", "services": services}
    (tmp_path / "stack.json").write_text(json.dumps(stack))
    assert not recorded_stack(Settings(home=tmp_path)).is_running
