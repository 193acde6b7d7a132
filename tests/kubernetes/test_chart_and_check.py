"""The chart on a real cluster, and what `freshrank check` says of a deployment that lacks one thing or another."""

import json
import re
import shlex

import pytest

from freshrank import __version__
from freshrank_airflow.check import PODS
from tests.kubernetes import images
from tests.kubernetes.deployment import LIGHT, documented
from tests.waiting import until

pytestmark = pytest.mark.kubernetes
CHART = ["charts/freshrank", "--values=values.yaml"]


def test_the_chart_passes_lint_and_a_dry_run_on_the_server(installed):
    installed.on_the_cluster("helm", "lint", "--strict", *CHART)
    rendered = installed.on_the_cluster("helm", "template", "other", *CHART, "--set=spark.executors=2")
    flags = ["--dry-run=server", "--validate=strict", "--warnings-as-errors", "--filename=-"]
    assert "role.rbac.authorization.k8s.io/other-spark" in installed.cluster.kubectl("create", *flags, stdin=rendered)
    assert f'appVersion: "{__version__}"' in (installed.folder / "charts/freshrank/Chart.yaml").read_text()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("image=", "Set `image`"),
        ("settings.FRESHRANK_BULK_STORAGE=", "Set `settings.FRESHRANK_BULK_STORAGE`"),
        ("stages.trian.image=x", "trian"),
        ("stages.train.node_selector.a=b", "node_selector"),
    ],
)
def test_a_missing_or_misspelt_value_is_named(installed, change, message):
    assert (
        message in installed.cluster.call("helm", "template", *CHART, f"--set={change}", folder=installed.folder).stderr
    )


def test_each_stage_has_its_own_pod_and_only_those_that_release_share_a_folder(installed):
    own = {"serviceAccountName": "reader", "secrets": ["lake"], "tolerations": [{"key": "spot", "operator": "Exists"}]}
    everyones = [{"key": "team", "operator": "Exists"}]
    change = f"--set-json=stages.check={json.dumps(own)},stages.default.tolerations={json.dumps(everyones)}"
    rendered = installed.on_the_cluster("helm", "template", "other", *CHART, change, "-s", "templates/stages.yaml")
    listed = installed.cluster.kubectl(
        "create", "--dry-run=server", "-f", "-", "-o", "jsonpath={}{'\\n'}", stdin=rendered
    )
    pods = {each["metadata"]["name"][6:]: each["template"]["spec"] for each in map(json.loads, listed.splitlines())}
    assert sorted(pods) == sorted(PODS)
    assert pods["check"]["serviceAccountName"] == "reader"
    assert pods["check"]["tolerations"] == everyones + own["tolerations"]
    assert [each["key"] for each in pods["train"]["tolerations"]] == ["team", "nvidia.com/gpu"]
    assert [each["secretRef"]["name"] for each in pods["check"]["containers"][0]["envFrom"]] == ["freshrank", "lake"]
    assert {name for name, pod in pods.items() if "nvidia.com/gpu" in str(pod["containers"])} == {"train", "experiment"}
    assert pods["train"]["nodeSelector"] == {"pool": "gpus"}
    assert {name for name, pod in pods.items() if "persistentVolumeClaim" in str(pod)} == {"monitor", "deploy"}
    (installed.folder / "cpu.yaml").write_text("stages: {train: {resources: {limits: {nvidia.com/gpu: null}}}}")
    assert '"nvidia.com/gpu":' not in installed.on_the_cluster("helm", "template", *CHART, "--values=cpu.yaml")


def test_the_watchdog_can_be_left_out(installed):
    assert "-watchdog" not in installed.on_the_cluster("helm", "template", *CHART, "--set=watchdog.enabled=false")


def test_airflow_may_do_no_more_than_run_jobs(installed):
    def may(*action):
        asked = ["auth", "can-i", "--as=system:serviceaccount:airflow:airflow-worker", *action]
        return installed.cluster.call("kubectl", *asked).returncode == 0

    assert may("create", "jobs")
    assert not may("create", "jobs", "--namespace=airflow")
    assert not may("get", "secrets")
    assert not may("update", "podtemplates")


def test_check_names_each_missing_part_of_airflows_side(installed):
    stranger = installed.cluster.write_config(installed.folder / "stranger.conf", installed.token("stranger"))
    broken = {"KUBECONFIG": str(stranger), "FRESHRANK_DATABASE_URL": "postgresql://tests@127.0.0.1/nothing"}
    said = installed.in_airflow(*documented("freshrank check"), expect=1, **broken)
    assert "these do not work: database, pool, permissions, pod templates." in said
    assert "Airflow may not get podtemplates, create jobs" in said

    remedy = shlex.split(re.search(r"no pool 'gpu'.*Run: (.*)", said)[1])
    installed.in_airflow(*remedy)
    said = installed.in_airflow(*documented("freshrank check"), expect=1, FRESHRANK_KUBERNETES_CONN_ID="typo")
    assert "gpu has 2 slots" in said
    assert "connection     FAILED: Airflow's connection 'typo' is missing" in said
    said = installed.in_airflow(*documented("freshrank check"), expect=1, FRESHRANK_PODS="ranking/other")
    assert "lacks the pod template other-wait" in said


def test_check_goes_on_in_a_pod_through_a_stored_connection(installed):
    installed.in_airflow(*documented("airflow pools set"))
    extra = json.dumps({"kube_config_path": installed.environment["KUBECONFIG"]})
    installed.in_airflow("airflow", "connections", "add", "stored", "--conn-type=kubernetes", f"--conn-extra={extra}")
    said = installed.in_airflow(*documented("freshrank check"), FRESHRANK_KUBERNETES_CONN_ID="stored", KUBECONFIG="")
    for finding in ("Days: 2, from 2026-01-01", "s3://logs/freshrank can be written", "/serving can be written"):
        assert finding in said


def test_an_airflow_inside_the_cluster_needs_no_connection(installed):
    variables = {name: installed.environment[name] for name in ("FRESHRANK_DATABASE_URL", "FRESHRANK_PODS")}
    variables |= {"AIRFLOW_HOME": "/dev/shm", "SPEC": installed.spec.read_text()}
    python = f"/opt/freshrank/{LIGHT.relative_to(images.ROOT)}/python -I -m"
    script = f'cd /dev/shm; echo "$SPEC" > feed.yaml; {python} airflow db migrate; '
    script += f"{python} freshrank_airflow.cli status feed.yaml"
    flags = [f"--image={images.FRESHRANK}", '--overrides={"spec": {"serviceAccountName": "airflow-triggerer"}}']
    flags += ["--namespace=airflow", "--restart=Never", *(f"--env={name}={value}" for name, value in variables.items())]
    installed.cluster.kubectl("run", "inside", *flags, "--command", "--", "bash", "-c", script)

    def ended():
        (pod,) = installed.cluster.get("pods", "--namespace=airflow")
        return pod["status"]["phase"] if pod["status"]["phase"] in ("Succeeded", "Failed") else None

    assert until(ended) == "Succeeded", installed.cluster.kubectl("logs", "--namespace=airflow", "inside")
