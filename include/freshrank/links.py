"""The names and addresses under which Airflow and MLflow show a pipeline."""

import re
from urllib.parse import quote

from freshrank.settings import Settings

PAGES, HOUSEKEEPING, REPORT = "/freshrank", "freshrank_housekeeping", "report.html"


def dag_id(pipeline: str) -> str:
    return f"retrain_{pipeline}"


def refresh_dag_id(pipeline: str) -> str:
    return f"refresh_{pipeline}"


def override_dag_id(pipeline: str) -> str:
    return f"override_{pipeline}"


def airflow_link(settings: Settings, dag: str, run: str | None = None) -> str | None:
    path = f"/dags/{dag}" + (f"/runs/{quote(run, safe='')}" if run else "")
    return settings.airflow_url and settings.airflow_url + path


def runbook_link(settings: Settings, entry: str) -> str:
    return f"{settings.airflow_url}{PAGES}/runbook#{entry}" if settings.airflow_url else f"docs/runbook.md#{entry}"


def mlflow_link(settings: Settings, page: str) -> str | None:
    """Without the query, MLflow opens in its view for generative AI, which lists neither runs nor versions."""
    server = settings.mlflow_store if settings.mlflow_store.startswith("http") else None
    base = settings.mlflow_url or (server and re.sub(r"(?<=://)[^/@]*@", "", server).rstrip("/"))
    return base and f"{base}/#{page}?workflowType=machine_learning"


def report_link(settings: Settings, run_page: str) -> str | None:
    return mlflow_link(settings, f"{run_page}/artifacts/{REPORT}")
