"""The names and addresses by which Airflow and MLflow show a pipeline."""

import re
from urllib.parse import quote

from freshrank.registry import REPORT
from freshrank.runs import Registration, Run
from freshrank.settings import Settings

PAGES, HOUSEKEEPING = "/freshrank", "freshrank_housekeeping"


def dag_id(pipeline: str) -> str:
    return f"retrain_{pipeline}"


def airflow_link(settings: Settings, dag: str, run: str | None = None) -> str | None:
    path = f"/dags/{dag}" + (f"/runs/{quote(run, safe='')}" if run else "")
    return settings.airflow_url and settings.airflow_url + path


def runbook_link(settings: Settings, entry: str) -> str:
    return f"{settings.airflow_url}{PAGES}/runbook#{entry}" if settings.airflow_url else f"docs/runbook.md#{entry}"


def mlflow_link(settings: Settings, page: str) -> str | None:
    server = settings.mlflow_store if settings.mlflow_store.startswith("http") else None
    base = settings.mlflow_url or (server and re.sub(r"(?<=://)[^/@]*@", "", server).rstrip("/"))
    return base and f"{base}/#{page}"


def run_link(settings: Settings, run: Run) -> str | None:
    registration = Registration.read_if_present(run.registration_file)
    return mlflow_link(settings, registration.page) if registration else None


def report_link(settings: Settings, run: Run) -> str | None:
    page = run_link(settings, run)
    return page and f"{page}/artifacts/{REPORT}"
