"""Two days through an Airflow that has only the light install. The tests follow on from each other."""

import httpx
import pytest
from sklearn.metrics import roc_auc_score

from freshrank.lifecycle.versions import version_served_as
from freshrank.stages import STAGES
from freshrank.state.journal import attempts, history
from freshrank.state.releases import ReleaseLog
from freshrank.state.runs import Run, Training
from freshrank_jobs.training.learner import learn_plan
from freshrank_jobs.training.served_model import as_served
from freshrank_models.scorer import score
from tests.kubernetes.deployment import AIRFLOW, DAYS, ROWS
from tests.waiting import DISTANT_CRON, until

pytestmark = pytest.mark.kubernetes
TRAINING = "freshrank/stage=train"


def auc_of(run):
    labels, scores, *_ = score(as_served(run), run.workspace.records, run.plan.holdout)
    return roc_auc_score(labels[:, 0], scores[:, 0])


def run_in_training(deployed, day):
    def has_begun():
        for task, (state, _) in deployed.tasks(day).items():
            assert state not in ("failed", "up_for_retry"), deployed.log(day, task)
        return [each for each in attempts(deployed.workspace, day) if each.stage == "train"]

    return Run(deployed.workspace, until(has_begun, 600)[0].source)


def test_on_the_first_day_a_training_pod_is_deleted(deployed):
    deployed.api("PATCH", "/dags/retrain_feed", {"is_paused": False})
    deployed.trigger("retrain_feed", DAYS[0], day=DAYS[0])
    run = run_in_training(deployed, DAYS[0])
    pods = until(lambda: len(found := deployed.pods(TRAINING, "Running")) == 2 and found)
    assert len({pod["status"]["podIP"] for pod in pods}) == 2
    until(lambda: deployed.tasks(DAYS[0])["train"] == ("deferred", 1), pause=0.1)
    until(run.partial_checkpoints, pause=0.05)
    deployed.cluster.kubectl("delete", "pod", max(pod["metadata"]["name"] for pod in pods), "--now")
    until(lambda: deployed.tasks(DAYS[0])["train"] == ("up_for_retry", 1))
    assert not run.checkpoint.exists()

    alone = Run(deployed.workspace, "one-worker")  # This fills the minute until Airflow's retry.
    alone.put(run.plan)
    learn_plan(alone, deployed.settings)
    deployed.await_success(DAYS[0])
    assert "Going on after pass" in deployed.log(DAYS[0], "train")
    assert "Host 1: Joined" in deployed.log(DAYS[0], "train")
    print(*(each.failure for each in attempts(run.workspace, DAYS[0]) if each.failure))
    print(f"AUC of one worker {auc_of(alone):.5f}, of two pods {auc_of(run):.5f}")
    assert auc_of(run) == pytest.approx(auc_of(alone), abs=0.001)
    assert auc_of(run) > 0.6
    assert run.require(Training).workers == 2
    assert run.require(Training).rows == alone.require(Training).rows
    assert deployed.servers_serving() == [1]


def test_on_the_second_spark_has_executors_the_scheduler_is_killed_and_the_servers_are_scaled(deployed):
    deployed.upgrade_chart("spark.executors=1")
    deployed.trigger("retrain_feed", DAYS[1], day=DAYS[1])
    until(lambda: deployed.pods("spark-role=executor", "Running") or deployed.tasks(DAYS[1])["extract"][1] > 1)
    assert deployed.tasks(DAYS[1])["extract"] == ("deferred", 1), deployed.log(DAYS[1], "extract")
    run = run_in_training(deployed, DAYS[1])
    until(lambda: len(deployed.pods(TRAINING, "Running")) == 2)
    deployed.servers.kill("scheduler")
    deployed.cluster.kubectl("scale", "deployment/freshrank-serving", "--replicas=2")
    until(run.checkpoint.exists)
    deployed.servers.start("scheduler")
    deployed.await_success(DAYS[1])
    assert deployed.tasks(DAYS[1])["train"] == ("success", 1)
    assert deployed.servers_serving() == [2, 2]


def test_each_day_gave_one_version_with_exact_rows_and_the_servers_score(deployed):
    first, second = history(deployed.workspace)
    print(*(f"{run.day}: AUC {run.auc:.4f}, {run.rows}, {run.seconds}" for run in (first, second)), sep="\n")
    assert [(run.version, run.outcome) for run in (first, second)] == [(1, "promoted"), (2, "promoted")]
    assert [run.rows.read for run in (first, second)] == [ROWS, 2 * ROWS]
    learnt = sum(Run(deployed.workspace, run.run).require(Training).rows for run in (first, second))
    assert learnt + second.rows.held_out == 2 * ROWS
    versions = httpx.get("http://127.0.0.1:5000/api/2.0/mlflow/model-versions/search", trust_env=False).json()
    assert sorted(each["version"] for each in versions["model_versions"]) == ["1", "2"]
    assert {pod["metadata"]["labels"]["freshrank/stage"] for pod in deployed.pods("freshrank/task")} >= set(STAGES)
    assert not (deployed.folder / ".freshrank").exists()

    address = deployed.pods("app.kubernetes.io/component=serving", "Running")[0]["status"]["podIP"]
    model = f"http://{address}:8501/v1/models/feed"
    inputs = httpx.get(f"{model}/metadata", trust_env=False).json()["metadata"]["signature_def"]["signature_def"]
    row = {
        name: "1" if each["dtype"] == "DT_STRING" else 1 for name, each in inputs["serving_default"]["inputs"].items()
    }
    reply = httpx.post(f"{model}/labels/stable:predict", json={"instances": [row]}, trust_env=False, timeout=60)
    assert 0 < reply.json()["predictions"][0]["click"] < 1


def test_the_models_page_and_the_watchdog_know_the_specs_of_the_bundle(deployed):
    login = {"username": "admin", "password": "tests-only"}
    with httpx.Client(base_url=AIRFLOW, trust_env=False, timeout=60) as airflow:
        airflow.headers["Authorization"] = f"Bearer {airflow.post('/auth/token', json=login).json()['access_token']}"
        assert "retrain_feed" in airflow.get("/freshrank/").raise_for_status().text
        assert DAYS[1] in airflow.get("/freshrank/pipeline?dag_id=retrain_feed").raise_for_status().text
    (watchdog,) = deployed.pods("app.kubernetes.io/component=watchdog", "Running")
    metrics = httpx.get(f"http://{watchdog['status']['podIP']}:9464/metrics", trust_env=False, timeout=60).text
    assert 'freshrank_live_version{pipeline="feed"} 2.0' in metrics
    assert 'freshrank_live_features_timestamp_seconds{pipeline="feed"}' in metrics


def test_an_override_runs_in_a_pod_and_its_reason_stays_text(deployed):
    reason = "$(FRESHRANK_DATABASE_URL) costs $$5 {{ ds }}"
    deployed.trigger("override_feed", "back", action="rollback", reason=reason, keep_days=True)
    deployed.await_success("back")
    assert ReleaseLog(deployed.workspace).live.reason == reason
    assert list(map(version_served_as, deployed.servers_serving())) == [1, 1]
    assert 1 not in deployed.servers_serving()  # It is a copy with the newest snapshot.


def test_the_light_command_line_overrides_too(deployed):
    deployed.in_airflow("freshrank", "promote", "specs/feed.yaml", 2, "--reason=It was sound.", LOGNAME="ann")
    assert ReleaseLog(deployed.workspace).live.by == "ann"
    assert list(map(version_served_as, deployed.servers_serving())) == [2, 2]


def test_housekeeping_runs_in_a_pod(deployed):
    deployed.api("PATCH", "/dags/freshrank_housekeeping", {"is_paused": False})
    deployed.trigger("freshrank_housekeeping", "tidy")
    deployed.await_success("tidy")
    assert deployed.pods("freshrank/stage=housekeeping", "Succeeded")


def test_clearing_a_task_removes_its_pod(deployed):
    deployed.api("PATCH", "/dags/retrain_feed", {"is_paused": False})
    deployed.trigger("retrain_feed", "no-logs", day="2026-01-09")
    until(lambda: "No data file is at s3://logs/feed/logs/dt=2026-01-09" in deployed.log("no-logs", "wait"))
    (pod,) = deployed.pods("freshrank/stage=wait", "Running")
    deployed.api("PATCH", "/dags/retrain_feed", {"is_paused": True})  # A next try would remove it too.
    clearing = {"dry_run": False, "only_failed": False, "dag_run_id": "no-logs", "task_ids": ["wait"]}
    deployed.api("POST", "/dags/retrain_feed/clearTaskInstances", clearing)
    until(lambda: not deployed.pods(f"job-name={pod['metadata']['labels']['job-name']}"), 60)


@pytest.mark.faults
def test_an_experiment_runs_in_one_pod(deployed):
    form = {"first_day": DAYS[1], "last_day": DAYS[1], "changes": ["model.embedding_dim=4"]}
    deployed.trigger("experiment_feed", "narrower", **form)
    deployed.await_success("narrower")
    assert "model.embedding_dim=4" in deployed.log("narrower", "conclude")


@pytest.mark.faults
def test_a_backfills_day_without_logs_holds_up_no_other(deployed):
    daily = deployed.spec.read_text().replace("name: feed", "name: daily")
    daily = daily.replace(f"20m, cron: '{DISTANT_CRON}'", "100s")
    (deployed.spec.parent / "daily.yaml").write_text(daily)
    deployed.api("PUT", f"/parseDagFile/{deployed.api('GET', '/dags/retrain_feed')['file_token']}")
    until(lambda: deployed.api("GET", "/dags/retrain_daily"))
    span = {"from_date": "2026-02-01T00:00:00Z", "to_date": "2026-02-02T23:00:00Z"}  # No logs come for these.
    deployed.api("POST", "/backfills", {"dag_id": "retrain_daily", **span})
    deployed.api("PATCH", "/dags/retrain_daily", {"is_paused": False})
    first, second = "backfill__2026-02-01*", "backfill__2026-02-02*"
    until(lambda: "No data file is at" in deployed.log(second, "wait"))
    assert "did not arrive" not in deployed.log(first, "wait")
    until(lambda: all("did not arrive" in deployed.log(run, "wait") for run in (first, second)))
