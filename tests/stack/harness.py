"""`freshrank up`, and pipelines to run on it."""

import re
from datetime import UTC, datetime, timedelta
from urllib.parse import quote

import pyarrow.parquet as pq

from freshrank.logs.input_files import InputFiles
from freshrank.periods import period_before, shifted
from freshrank.settings import Settings
from freshrank.spec.loading import load_spec
from freshrank.state.journal import history
from freshrank.state.workspace import open_workspace
from freshrank_jobs.local.airflow import Scheduler
from tests.builders import dataset_named, make_spec, publish_day, shop_rows
from tests.terminal import Terminal
from tests.waiting import until

# It is about noon there, so that no test sees the day change.
ZONE = f"Etc/GMT{datetime.now(UTC).hour - 12:+}"
YESTERDAY = period_before(datetime.now(UTC), ZONE, hourly=False)
# Airflow's own way to change tasks, here so that retries and timeouts take seconds.
POLICY = """
from datetime import timedelta

def task_policy(task):
    task.retries, task.retry_delay = min(task.retries, 1), timedelta(seconds=1)
    if (task.dag_id, task.task_id) == ("retrain_slow", "check"):
        task.execution_timeout = timedelta(seconds=3)
"""


def cron_at(moment):
    """Once a day, to the second."""
    local = moment + timedelta(hours=-int(ZONE.removeprefix("Etc/GMT")))
    return f"{local.minute} {local.hour} * * * {local.second}"


class Shop:
    def __init__(self, home, name, **sections):
        self.name, self.dag, self.logs = name, f"/dags/retrain_{name}", home / "raw" / name
        self.file, self.workspace = home / f"pipelines/{name}.yaml", open_workspace(Settings(home=home), name)
        self._sections = {
            "logs": {"path": f"{self.logs}/{{day}}", "timezone": ZONE},
            "labels": {"click": "_label_click"},
        }
        self.edit(**sections)

    def edit(self, **sections):
        self._sections |= sections
        self.file.parent.mkdir(exist_ok=True)
        self.file.write_text(make_spec(name=self.name, **self._sections).model_dump_json(exclude_defaults=True))

    def deliver(self, days_ago, rows):
        folder = self.logs / shifted(YESTERDAY, 1 - days_ago)
        folder.mkdir(parents=True)
        pq.write_table(rows, folder / "part.parquet")
        (folder / "_SUCCESS").touch()
        return folder.name

    def deliver_extracted(self, days_ago):
        """With its records, so that the run starts no Spark."""
        rows, spec = shop_rows(4000, days_ago), load_spec(self.file)
        day = self.deliver(days_ago, rows)
        dataset = dataset_named(self.workspace, publish_day(self.workspace, spec, day, rows))
        self.workspace.documents.put(InputFiles.find(spec, day).dataset_name, dataset)
        return day

    def ended(self):
        return [run for run in history(self.workspace) if run.outcome != "failed"]


class Stack:
    def __init__(self, home, pager):
        self.home, self.pager, self.freshrank = home, pager, Terminal(home)
        self.freshrank.environment["FRESHRANK_ALERTS"] = pager.url
        (home / "airflow/config").mkdir(parents=True)
        (home / "airflow/config/airflow_local_settings.py").write_text(POLICY)

    def up(self):
        self.printed = self.freshrank("up", *(f"--{name}-port=0" for name in ("airflow", "mlflow", "serving", "grpc")))
        self.links = dict(re.findall(r"(\w+) +(http://[\d.:]+)", self.printed.stdout))
        self.password = re.search(r"password (\S+)\)", self.printed.stdout)[1]
        self.api = Scheduler(self.links["Airflow"], self.password).call

    def reparse(self):
        self.api("PUT", f"/parseDagFile/{until(lambda: self.api('GET', '/dags/retrain_feed'))['file_token']}")

    def schedule(self, windows):
        """Gives each shop a scheduled run, at once, and returns its time."""
        moment = (datetime.now(UTC) + timedelta(seconds=35)).replace(microsecond=0)
        for shop, seconds in windows.items():
            shop.edit(schedule={"cron": cron_at(moment), "window": f"{seconds}s"})
        self.reparse()
        for shop in windows:
            until(lambda shop=shop: (self.api("GET", shop.dag) or {}).get("timetable_summary") == cron_at(moment))
            self.api("PATCH", shop.dag, {"is_paused": False})
        return moment

    def switch_on(self, shop):
        self.reparse()
        until(lambda: self.api("GET", shop.dag))
        self.api("PATCH", shop.dag, {"is_paused": False})

    def announce(self, asset, day):
        """Does what the DAG that writes the logs would."""
        (found,) = (each for each in self.api("GET", "/assets")["assets"] if each["name"] == asset)
        self.api("POST", "/assets/events", {"asset_id": found["id"], "extra": {"day": day}})

    def runs(self, shop):
        return self.api("GET", f"{shop.dag}/dagRuns?order_by=id")["dag_runs"]

    def tasks(self, shop, task, run=None):
        path = f"{shop.dag}/dagRuns/{quote(run['dag_run_id'], safe='') if run else '~'}/taskInstances?task_id={task}"
        return self.api("GET", path)["task_instances"]

    def gpus(self, slots):
        self.api("PATCH", "/pools/gpu", {"pool": "gpu", "slots": slots, "include_deferred": False})

    def events(self, asset):
        found = self.api("GET", "/assets/events?order_by=timestamp")["asset_events"]
        return [event["extra"] for event in found if event["name"] == asset]
