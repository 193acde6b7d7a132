"""Airflow's API server without a scheduler, so a run that a button asks for stays queued, where a test can read it."""

import json
import socket
import subprocess
from types import SimpleNamespace

import pytest

from freshrank.settings import Settings
from freshrank_jobs.local.airflow import LocalAirflow, Scheduler, airflow_command
from tests.browser.histories import History
from tests.browsing import Visitor, chromium
from tests.cluster.servers import Servers, answers


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    settings = Settings(home=tmp_path_factory.mktemp("site"), mlflow_url="http://127.0.0.1:1")
    site = SimpleNamespace(
        settings=settings,
        young=History(settings, "young", 1),
        old=History(settings, "old", 1000, refused=range(14, 1000, 41)),
        troubled=History(settings, "troubled", 6, refused=[2]),
        careful=History(settings, "careful", 4, held=4),
        damaged=History(settings, "damaged", 1),
    )
    airflow, servers = LocalAirflow(settings, settings.pipelines), Servers(settings.home)
    airflow.prepare()
    (settings.home / "airflow/passwords.json").write_text(json.dumps({"admin": "admin", "reader": "reader"}))
    subprocess.run(airflow_command("dags", "reserialize"), env=airflow.environment, check=True, capture_output=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    own = {"AIRFLOW__API__PORT": str(port), "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_USERS": "admin:admin,reader:viewer"}
    servers.start("airflow", airflow_command("api-server", "--apps=core"), **airflow.environment | own)
    try:
        site.url = f"http://127.0.0.1:{port}"
        servers.wait(lambda: answers("GET", f"{site.url}/api/v2/monitor/health"))
        site.api = Scheduler(site.url, "admin").call
        for name in ("young", "old", "troubled"):
            site.api("PATCH", f"/dags/retrain_{name}", {"is_paused": False})
        site.asked = lambda dag: site.api("GET", f"/dags/{dag}/dagRuns?order_by=id")["dag_runs"]
        yield site
    finally:
        servers.stop()


@pytest.fixture(scope="module")
def admin(site, tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("profile")) as driver:
        yield Visitor(driver, site.url, "admin", "admin")


@pytest.fixture
def reader(site, tmp_path):
    with chromium(tmp_path) as driver:
        yield Visitor(driver, site.url, "reader", "reader")
