"""Who may reach which pod, worked out from the rendered chart. The test cluster's network enforces no policy."""

import json
import subprocess

import pytest
from ruamel.yaml import YAML

from tests.kubernetes.cluster import BIN
from tests.kubernetes.images import ROOT

pytestmark = pytest.mark.kubernetes
REQUIRED = [f"settings.FRESHRANK_{name}=x" for name in ("BULK_STORAGE", "MLFLOW_URI", "AIRFLOW_URL")]
STRANGER, CALLER = {"app": "other"}, {"app": "feed"}


class Chart:
    def __init__(self, release="ours", *flags):
        values = f"--set=image=x,spark.executors=1,{','.join(REQUIRED)}"
        command = [BIN / "helm", "template", release, ROOT / "charts/freshrank", values, *flags]
        objects = filter(None, YAML(typ="safe").load_all(subprocess.check_output(command, text=True)))
        self.objects = {(each["kind"], each["metadata"]["name"].partition("-")[2]): each for each in objects}
        self.server = self.objects["Deployment", "serving"]["spec"]["template"]
        self.spark = self.objects["ConfigMap", "spark"]["data"]

    def stage(self, name):
        """The labels of a stage's pod, with the one that Airflow adds."""
        return self.objects["PodTemplate", name]["template"]["metadata"]["labels"] | {"freshrank/stage": name}

    def admits(self, caller, pod, port):
        def selects(selector, labels):
            return selector["matchLabels"].items() <= labels.items()

        policies = [each["spec"] for (kind, _), each in self.objects.items() if kind == "NetworkPolicy"]
        policies = [policy for policy in policies if selects(policy["podSelector"], pod)]
        return not policies or any(
            {"port": port} in rule.get("ports", [{"port": port}])
            and ("from" not in rule or any(selects(peer["podSelector"], caller) for peer in rule["from"]))
            for policy in policies
            for rule in policy["ingress"]
        )


@pytest.fixture(scope="module")
def chart():
    return Chart()


def test_only_its_own_training_pods_reach_a_training_pod(chart):
    train = chart.stage("train")
    assert chart.admits(train, train, 40000)
    for other in (STRANGER, chart.stage("extract"), Chart("theirs").stage("train")):
        assert not chart.admits(other, train, 40000)


def test_sparks_driver_and_executors_reach_each_other_with_a_secret(chart):
    driver, executor = chart.stage("extract"), YAML(typ="safe").load(chart.spark["executor.yaml"])["metadata"]["labels"]
    assert chart.admits(driver, executor, 7079)
    assert chart.admits(executor, driver, 7078)
    assert not chart.admits(STRANGER, executor, 7079)
    assert "spark.authenticate true" in chart.spark["spark-defaults.conf"]


def test_a_stranger_reaches_no_stage_but_does_reach_rest_and_the_watchdogs_metrics(chart):
    stages = [name for kind, name in chart.objects if kind == "PodTemplate"]
    assert [name for name in stages if chart.admits(STRANGER, chart.stage(name), 40000)] == []
    assert chart.admits(STRANGER, chart.server["metadata"]["labels"], 8501)
    watchdog = chart.objects["Deployment", "watchdog"]["spec"]["template"]["metadata"]["labels"]
    assert chart.admits(STRANGER, watchdog, 9464)


def test_the_model_servers_have_no_grpc_port_by_default(chart):
    assert "--port=0" in chart.server["spec"]["containers"][0]["args"]
    assert [port["port"] for port in chart.objects["Service", "serving"]["spec"]["ports"]] == [8501]


def test_grpc_is_open_only_to_the_callers_that_are_named():
    chart = Chart("ours", f"--set-json=serving.grpcFrom={json.dumps([{'podSelector': {'matchLabels': CALLER}}])}")
    assert "--port=8500" in chart.server["spec"]["containers"][0]["args"]
    assert chart.admits(CALLER, chart.server["metadata"]["labels"], 8500)
    assert not chart.admits(STRANGER, chart.server["metadata"]["labels"], 8500)
