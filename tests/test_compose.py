"""The compose stack has never met a Docker engine, so all that it names is checked against what reads it."""

import json
import os
import re
import shutil
import subprocess
import sysconfig
import tomllib
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from cryptography.fernet import Fernet
from ruamel.yaml import YAML

from freshrank import __version__
from freshrank.settings import Settings
from freshrank_jobs.local.stack import WAITING_FOR_THE_API
from freshrank_jobs.release.folder import Entry, ServingFolder

ROOT = Path(__file__).parents[1]
SERVICES = YAML(typ="safe").load(ROOT / "docker-compose.yaml")["services"]
ENVIRONMENT = SERVICES["scheduler"]["environment"]


def mounts(service):
    return {volume.partition(":ro")[0].rpartition(":")[2]: volume for volume in SERVICES[service]["volumes"]}


def test_compose_takes_both_files_but_not_without_generated_passwords(tmp_path):
    if not shutil.which("docker-compose"):
        pytest.skip("docker-compose is not on the PATH")
    subprocess.run(["make", "-s", "-f", ROOT / "Makefile", ".env"], cwd=tmp_path, check=True)
    command = ["docker-compose", "-f", "docker-compose.yaml", "-f", "docker-compose.gpu.yaml", "--env-file"]
    options = {"cwd": ROOT, "capture_output": True, "text": True}
    assert "Run make .env" in subprocess.run([*command, os.devnull, "config"], **options).stderr
    done = subprocess.run([*command, tmp_path / ".env", "config", "--format=json"], check=True, **options)
    scheduler = json.loads(done.stdout)["services"]["scheduler"]
    assert scheduler["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    Fernet(scheduler["environment"]["AIRFLOW__CORE__FERNET_KEY"])


@pytest.mark.parametrize("name", SERVICES)
def test_each_service_is_pinned_checked_on_loopback_and_without_a_fixed_secret(name):
    service = SERVICES[name]
    assert re.search(r":\d+\.\d+", service["image"])
    assert name == "prepare" or service["healthcheck"]["test"]
    assert all(port.startswith("127.0.0.1:") for port in service.get("ports", []))
    assert service["logging"]["options"]["max-size"]
    for key, value in service.get("environment", {}).items():
        if re.search("PASSWORD$|SECRET|_KEY", key) or "@" in value:
            assert ":?Run make .env}" in value, key


def test_the_images_are_the_versions_in_the_lock():
    locked = dict(re.findall(r"^([\w-]+)==([\d.]+)", (ROOT / "requirements.txt").read_text(), re.MULTILINE))
    assert f"FROM apache/airflow:slim-{locked['apache-airflow']}-" in (ROOT / "Dockerfile").read_text()
    assert SERVICES["serving"]["image"] == f"tensorflow/serving:{locked['tensorflow']}"
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert SERVICES["scheduler"]["image"] == f"freshrank:{__version__}"
    wheel, sent = project["tool"]["hatch"]["build"]["targets"]["wheel"], (ROOT / ".dockerignore").read_text().split()
    for path in (*wheel["packages"], *wheel["force-include"], "docker/prepare.sh", "docker/entrypoint.sh"):
        assert {f"!{path}", f"!{path.partition('/')[0]}"} & set(sent), path


def test_every_variable_is_one_that_freshrank_or_airflow_reads():
    from airflow.configuration import conf

    for key in ENVIRONMENT:
        if key.startswith("FRESHRANK_"):
            assert key.removeprefix("FRESHRANK_").lower() in Settings.model_fields
        elif key.startswith("AIRFLOW__"):
            _, section, option = key.lower().split("__")
            assert option in conf.configuration_description[section]["options"]
        else:
            assert key == f"AIRFLOW_CONN_{Settings().spark_conn_id.upper()}"


def test_airflow_and_mlflow_take_their_flags():
    from airflow.cli.cli_parser import get_parser
    from mlflow.cli import server

    for name in ("api-server", "scheduler", "dag-processor", "triggerer"):
        check = SERVICES[name]["healthcheck"]["test"]
        for arguments in [SERVICES[name]["command"], *([check[2:]] if check[1] == "airflow" else [])]:
            assert get_parser().parse_args(arguments).func
    options = server.make_context("server", SERVICES["mlflow"]["command"][1:]).params
    for address in (ENVIRONMENT["FRESHRANK_MLFLOW_URI"], ENVIRONMENT["FRESHRANK_MLFLOW_URL"]):
        assert urlsplit(address).netloc in options["allowed_hosts"].split(",")
    assert options["artifacts_destination"] in mounts("mlflow")
    assert Path(sysconfig.get_path("scripts"), *SERVICES["spark-master"]["entrypoint"]).exists()


def test_tasks_executors_and_the_model_server_see_the_same_files(tmp_path):
    for key in ("FRESHRANK_HOME", "FRESHRANK_PIPELINES", "FRESHRANK_SERVING_FOLDER"):
        assert ENVIRONMENT[key] in mounts("scheduler")
    assert mounts("spark-worker") == mounts("api-server") == mounts("triggerer") == mounts("scheduler")
    mount = ENVIRONMENT["FRESHRANK_SERVING_MOUNT"]
    volumes = mounts("serving")[mount], mounts("scheduler")[ENVIRONMENT["FRESHRANK_SERVING_FOLDER"]]
    assert {volume.partition(":")[0] for volume in volumes} == {"serving"}
    folder = ServingFolder(Settings(home=tmp_path, serving_mount=mount))
    folder.configure("shop", Entry(versions={1}, stable=1))
    assert f'base_path: "{mount}/models/shop"' in folder.config_file.read_text()
    page = (ROOT / "docs/infrastructure.md").read_text()
    documented = re.findall(r"--\w+=[\w/.]+", page.replace("MOUNT/", f"{mount}/"))
    assert SERVICES["serving"]["command"] == documented
    assert documented[0].endswith(folder.config_file.name)
    for key in ("FRESHRANK_SERVING_URL", "FRESHRANK_MLFLOW_URI", "AIRFLOW__CORE__EXECUTION_API_SERVER_URL"):
        address = urlsplit(ENVIRONMENT[key])
        assert any(port.endswith(f":{address.port}") for port in SERVICES[address.hostname]["ports"])


def test_the_model_server_has_no_grpc_port_through_which_to_replace_its_config():
    assert "--port=0" in SERVICES["serving"]["command"]
    assert SERVICES["serving"]["ports"] == ["127.0.0.1:8501:8501"]


def test_tasks_wait_for_the_api_server_as_they_do_on_one_machine():
    assert WAITING_FOR_THE_API.items() <= ENVIRONMENT.items()


def test_the_watchdog_waits_for_no_other_service():
    assert "depends_on" not in SERVICES["watchdog"]
    assert SERVICES["watchdog"]["entrypoint"][0] == "freshrank"  # The image's own would wait for the database.
