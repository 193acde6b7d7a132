"""Submits a run to the scheduler of `freshrank up`, so that it waits its turn behind the others."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import quote

import httpx

from freshrank.errors import FreshrankError, error_summary
from freshrank.links import dag_id
from freshrank.periods import Period
from freshrank_jobs.local.airflow import USER, attended_run


class Scheduler:
    def __init__(self, url: str, password: str) -> None:
        self._http = httpx.Client(base_url=url, timeout=120, trust_env=False)
        self._login = {"username": USER, "password": password}

    def takes(self, pipeline: str) -> bool:
        """Say whether the scheduler would run this pipeline. It leaves the runs of a paused DAG queued."""
        dag = self.call("GET", f"/dags/{dag_id(pipeline)}")
        return bool(dag) and not (dag["is_paused"] or dag["is_stale"])

    def run_day(self, pipeline: str, day: Period, full_retrain: bool, tick: Callable[[], None]) -> None:
        runs = f"/dags/{dag_id(pipeline)}/dagRuns"
        begun = self.call("POST", runs, {"logical_date": None, "conf": attended_run(day, full_retrain)})
        run = f"{runs}/{quote(begun['dag_run_id'], safe='')}"
        try:
            while self.call("GET", run)["state"] in ("queued", "running"):
                tick()
                time.sleep(1)
        except KeyboardInterrupt:
            with suppress(FreshrankError):
                self.call("PATCH", run, {"state": "failed"})
            raise

    def call(self, method: str, path: str, body: object = None) -> Any:
        """Call Airflow's REST API. Return the reply's JSON, or None if the resource does not exist."""
        try:
            if "Authorization" not in self._http.headers:
                token = self._http.post("/auth/token", json=self._login).raise_for_status().json()["access_token"]
                self._http.headers["Authorization"] = f"Bearer {token}"
            reply = self._http.request(method, f"/api/v2{path}", json=body)
            return None if reply.status_code == httpx.codes.NOT_FOUND else reply.raise_for_status().json()
        except httpx.HTTPError as error:
            raise FreshrankError(
                f"Airflow failed: {error_summary(error)}. Run `freshrank up` or `freshrank down`."
            ) from None
