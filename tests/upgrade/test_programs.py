"""What users wrote against the release, run with today's code: DAG files, command lines and scripts."""

import json
import re
import subprocess
import sys
from bisect import insort

import psutil
import pytest

from freshrank.settings import Settings, shipped
from freshrank_jobs.local.airflow import LocalAirflow
from freshrank_jobs.release.servers import model_server
from tests.receivers import Pager, serving
from tests.terminal import Terminal
from tests.waiting import command_of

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


def test_every_released_command_and_option_is_still_there(released_python):
    assert last_json(python("-c", COMMANDS)).items() >= last_json(released_python("-c", COMMANDS)).items()


def test_the_released_dag_files_and_todays_give_the_tasks_that_the_release_had(old, released, released_python):
    environment = LocalAirflow(Settings(home=old.home), old.folder).environment
    then = last_json(released_python("-c", DAGS, released / "dags", **environment))
    assert len(then) == 22
    for name in ("news", "shop"):
        for optional_field in ("keep_days", "if_live", "day"):  # The form has gained these.
            insort(then[f"override_{name}.override"][-2], optional_field)
    assert last_json(python("-c", DAGS, released / "dags", environment=environment)) == then
    now = last_json(python("-c", DAGS, shipped("dags"), environment=environment))
    for name in ("news", "shop"):  # Today's files put a task between `check` and `plan`.
        assert now.pop(f"retrain_{name}.monitor")[0] == ["check"]
        then[f"retrain_{name}.plan"][0] = ["monitor"]
    assert {name: task for name, task in now.items() if not name.startswith("experiment_")} == then


def test_the_released_dag_files_retrain_roll_back_and_keep_house(old, released):
    with model_server(settings := Settings(home=old.home)) as url:
        environment = LocalAirflow(settings, old.news, url).environment
        environment["AIRFLOW__CORE__DAGS_FOLDER"] = str(released / "dags")
        runs = {
            "retrain_news": {"day": "2026-03-03", "attended": True},
            "override_news": {"reason": "why not"},
            "freshrank_housekeeping": {},
        }
        python("-c", RUN_DAG, released / "dags", json.dumps(runs), environment=environment)
    status = old.freshrank.status(old.news)
    assert [run["outcome"] for run in status["runs"]] == ["promoted", "promoted"]
    assert (status["live"]["version"], status["rolled_back"]) == (1, [2])


def test_the_released_command_lines_work_on_the_released_home(old, tmp_path):
    """`demo`, `serve`, `up` and `worker` keep running, or take minutes. Other tests run them, with the same options."""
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


def test_the_released_containers_script_finds_what_it_imports(released, tmp_path):
    script = re.search(r"'PYTHON'\n(.*)\nPYTHON", (released / "docker/prepare.sh").read_text(), re.DOTALL)[1]
    variables = {"AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE": f"{tmp_path}/passwords", "ADMIN_PASSWORD": "a"}
    python("-c", script, environment=Terminal(tmp_path).environment | variables)
    assert "model_config_list" in (tmp_path / "serving/models.config").read_text()


def test_down_stops_a_stack_that_the_release_started(released_python, tmp_path):
    start = f"""
import os
from pathlib import Path
from freshrank_jobs.local.processes import Service
from freshrank_jobs.local.stack_record import Ports, Stack
service = Service.start(["sleep", "60"], os.environ, Path("{tmp_path}/log"))
ports = Ports(airflow=1, mlflow=2, serving=3, grpc=4)
Stack(ports=ports, pipelines="/", services={{"scheduler": service}}).write(Path("{tmp_path}/stack.json"))
print(service.pid)
"""
    process = psutil.Process(int(released_python("-c", start)))
    assert Terminal(tmp_path)("down").stdout == "Stopped.\n"
    assert not command_of(process)
