"""A team's deployment, made by following docs/deployment.md. Its files and commands are taken from that page."""

import json
import os
import re
import shlex
import subprocess

import httpx
from sqlalchemy import create_engine, text

from freshrank.settings import Settings
from freshrank.state.workspace import open_workspace
from freshrank_jobs.local.airflow import Scheduler
from tests.cluster import outside
from tests.cluster.servers import CLIENT_ENVIRONMENT, POSTGRES, TOOLS, answers
from tests.kubernetes import images
from tests.kubernetes.cluster import NODE
from tests.terminal import Terminal
from tests.waiting import DISTANT_CRON, until

PAGE = (images.ROOT / "docs/deployment.md").read_text()
LIGHT = TOOLS / "airflow/bin"
DAYS, ROWS = ["2026-01-01", "2026-01-02"], 150_000
DATABASE, AIRFLOW = f"postgresql://tests@{NODE}/state", f"http://{NODE}:8080"
SECRETS = {
    **{name: value for name, value in CLIENT_ENVIRONMENT.items() if name.startswith("AWS_")},
    "AWS_ENDPOINT_URL": f"http://{NODE}:8333",
    "FRESHRANK_DATABASE_URL": DATABASE,
}
SMALL = {"resources": {"requests": {"cpu": "10m", "memory": "64Mi"}}}
# What differs here from the page's example.
VALUES = {
    "image": images.FRESHRANK,
    "settings": {
        "FRESHRANK_BULK_STORAGE": "s3://logs/freshrank",
        "FRESHRANK_MLFLOW_URI": f"http://{NODE}:5000",
        "FRESHRANK_AIRFLOW_URL": AIRFLOW,
        # These cut a small training into several passes, with a checkpoint after each.
        "FRESHRANK_CACHE_SIZE": 2_000_000,
        "FRESHRANK_CHECKPOINT_SECONDS": 0,
    },
    "stages": dict.fromkeys(["default", "wait", "extract", "train", "housekeeping"], SMALL),
    "spark": {
        "conf": {
            "spark.driver.memory": "1g",
            "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1",
            "spark.executor.extraJavaOptions": "-XX:TieredStopAtLevel=1",
            "spark.executor.memoryOverhead": "1g",
            "spark.kubernetes.executor.request.cores": "10m",
            "spark.sql.shuffle.partitions": 2,
        }
    },
    "serving": {"image": images.SERVING, "replicas": None, **SMALL},
}
MORE_SPEC = f"""\
  counters: {{post_stats: {{by: post_id, windows: [1d]}}}}
train: {{epochs: 1, batch_size: 256}}
holdout: {{fraction: 0.2}}
schedule: {{window: 20m, cron: '{DISTANT_CRON}'}}
"""


def documented(start):
    (line,) = re.findall(rf"^{re.escape(start)}.*", PAGE, re.MULTILINE)
    return shlex.split(line)


def block(language):
    return re.search(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)[1]


class Deployment:
    def __init__(self, cluster):
        self.cluster, self.servers, self.folder = cluster, cluster.servers, cluster.folder / "team"
        self.bundle = self.folder / "bundle"
        self.spec = self.bundle / "specs/feed.yaml"
        self.spec.parent.mkdir(parents=True)
        self.settings = Settings(home=self.folder / "tests", database_url=DATABASE, bulk_storage="s3://logs/freshrank")
        # Airflow has neither the bucket's credentials nor any folder of the pods'.
        self.environment = {
            "PATH": f"{LIGHT}:/usr/bin:/bin",
            "HOME": str(self.folder),
            "AIRFLOW__API__HOST": NODE,
            "AIRFLOW__API_AUTH__JWT_SECRET": "tests-only" * 7,
            "AIRFLOW__CORE__DAGS_FOLDER": str(self.bundle),
            "AIRFLOW__CORE__EXECUTION_API_SERVER_URL": f"{AIRFLOW}/execution/",
            "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
            "AIRFLOW__CORE__PARALLELISM": "3",
            "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE": str(self.folder / "passwords.json"),
            "AIRFLOW__DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL": "3600",
            "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": f"{POSTGRES}/airflow",
            "FRESHRANK_AIRFLOW_URL": AIRFLOW,
            "FRESHRANK_DATABASE_URL": DATABASE,
            "FRESHRANK_PODS": re.search(r"FRESHRANK_PODS=([\w/]+)", PAGE)[1],
            "FRESHRANK_TRAIN_HOSTS": "2",
            "KUBECONFIG": str(self.folder / "airflow.conf"),
        }
        self.api = Scheduler(AIRFLOW, "tests-only").call

    @property
    def workspace(self):
        return open_workspace(self.settings, "feed")

    def prepare_cluster(self):
        """Make what a company's cluster has already: Airflow's accounts, a pool of GPU nodes and shared storage."""
        kubectl = self.cluster.kubectl
        kubectl("create", "namespace", "airflow")
        for account in ("airflow-worker", "airflow-triggerer", "stranger"):
            kubectl("--namespace=airflow", "create", "serviceaccount", account)
        self.cluster.write_config(self.folder / "airflow.conf", self.token("airflow-worker"))
        kubectl("label", "node/node", "pool=gpus")
        (models := self.folder / "models").mkdir()
        models.chmod(0o777)
        volume = {"accessModes": ["ReadWriteMany"], "capacity": {"storage": "1Ti"}, "hostPath": {"path": str(models)}}
        described = {"metadata": {"name": "models"}, "spec": volume | {"storageClassName": "shared-files"}}
        kubectl(
            "create", "--filename=-", stdin=json.dumps({"apiVersion": "v1", "kind": "PersistentVolume"} | described)
        )

    def token(self, account):
        return self.cluster.kubectl("--namespace=airflow", "create", "token", account, "--duration=3h").strip()

    def install_chart(self):
        (self.folder / "freshrank.env").write_text("".join(f"{name}={value}\n" for name, value in SECRETS.items()))
        (self.folder / "values.yaml").write_text(block("yaml"))
        (self.folder / "here.json").write_text(json.dumps(VALUES))
        (self.folder / "charts").symlink_to(images.ROOT / "charts")
        self.on_the_cluster(*documented("kubectl create namespace"))
        self.cluster.kubectl("label", "namespace/ranking", "pod-security.kubernetes.io/enforce=restricted")
        self.on_the_cluster(*documented("kubectl --namespace"))
        self.on_the_cluster(*documented("helm install"), "--values=here.json")

    def upgrade_chart(self, *changes):
        flags = ["--values=values.yaml", "--values=here.json", "--no-hooks", *(f"--set={each}" for each in changes)]
        self.on_the_cluster("helm", "upgrade", "freshrank", "charts/freshrank", *flags)

    def on_the_cluster(self, *command):
        done = self.cluster.call(*command, folder=self.folder)
        assert done.returncode == 0, done.stderr + self.cluster.kubectl("get", "events")
        return done.stdout

    def write_logs_and_spec(self):
        logs = self.folder / "simulated"
        Terminal(self.folder)("simulate", logs, "--day", DAYS[0], "--to", DAYS[1], f"--rows={ROWS}")
        outside.put_folder(logs, "s3://logs/feed")
        spec = re.sub(r"path: ([\w/={}.]*[\w}])", r'path: "s3://logs/feed/\1"', (logs / "pipeline.yaml").read_text())
        self.spec.write_text(spec + MORE_SPEC)
        (self.bundle / "freshrank_dags.py").write_text(block("python"))

    def in_airflow(self, program, *arguments, expect=0, **variables):
        """Run a command as someone would in a shell of Airflow's. Return all that it printed."""
        command, environment = [LIGHT / program, *map(str, arguments)], self.environment | variables
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "timeout": 240}
        done = subprocess.run(command, env=environment, cwd=self.bundle, **options)
        assert done.returncode == expect, done.stdout
        return done.stdout

    def start_airflow(self):
        (self.folder / "passwords.json").write_text(json.dumps({"admin": "tests-only"}))
        bare = ["env", "--ignore-environment", *(f"{name}={value}" for name, value in self.environment.items())]
        for service in ("api-server", "dag-processor", "scheduler", "triggerer"):
            flags = ["--skip-serve-logs"] * (service in ("scheduler", "triggerer"))
            self.servers.start(service, [*bare, LIGHT / "airflow", service, *flags])
        self.servers.wait(lambda: answers("GET", f"{AIRFLOW}/api/v2/version"))
        self.servers.wait(lambda: self.api("GET", "/dags/retrain_feed"))
        self.api("PATCH", "/dags/freshrank_housekeeping", {"is_paused": True})

    def trigger(self, dag, run, **conf):
        self.api("POST", f"/dags/{dag}/dagRuns", {"dag_run_id": run, "logical_date": None, "conf": conf})

    def tasks(self, run):
        """Return each task's state and number of tries."""
        with create_engine(f"{POSTGRES}/airflow").connect() as connection:
            query = text("SELECT task_id, state, try_number FROM task_instance WHERE run_id = :run")
            return {task: (state, tries) for task, state, tries in connection.execute(query, {"run": run})}

    def await_success(self, run):
        def has_succeeded():
            states = {task: state for task, (state, _) in self.tasks(run).items()}
            for task in (task for task, state in states.items() if state == "failed"):
                raise AssertionError(self.log(run, task))
            return set(states.values()) <= {"success", "skipped"}

        until(has_succeeded, 900)

    def log(self, run, task):
        """Return what the task and its trigger have logged, in all tries."""
        files = sorted((self.folder / "airflow/logs").glob(f"*/run_id={run}/task_id={task}/*"), key=os.path.getmtime)
        entries = (json.loads(line) for file in files for line in file.read_text().splitlines())
        return "\n".join(f"{entry.get('event')} {entry.get('error_detail', '')}" for entry in entries)

    def pods(self, selector, phase=None):
        pods = self.cluster.get("pods", f"--selector={selector}")
        return [pod for pod in pods if phase in (None, pod["status"]["phase"])]

    def servers_serving(self):
        """Ask each replica of the model server which version is stable."""
        pods = self.pods("app.kubernetes.io/component=serving", "Running")
        urls = (f"http://{pod['status']['podIP']}:8501/v1/models/feed/labels/stable/metadata" for pod in pods)
        return [int(httpx.get(url, trust_env=False, timeout=60).json()["model_spec"]["version"]) for url in urls]
