"""The full install's operator submits to a k8s:// master, and the driver runs in a pod."""

import json
import os
import sys

import pytest

from freshrank.lifecycle.plan import DatasetVersion
from freshrank.pipelines import Pipeline
from freshrank.spec.loading import load_spec
from tests.dags.contexts import context
from tests.kubernetes.cluster import API
from tests.kubernetes.deployment import DAYS, ROWS, VALUES

pytestmark = [pytest.mark.kubernetes, pytest.mark.faults]


def test_extraction_in_cluster_deploy_mode(installed, tmp_path, monkeypatch):
    from freshrank_airflow.factories import retraining_dag

    installed.upgrade_chart("spark.executors=1")
    (chart,) = installed.cluster.get("configmaps", "--field-selector=metadata.name=freshrank-spark")
    pod = chart["data"]["executor.yaml"]
    (tmp_path / "pod.yaml").write_text(pod.replace("automountServiceAccountToken: false", ""))
    conf = VALUES["spark"]["conf"] | {
        "spark.executor.instances": 1,
        "spark.kubernetes.authenticate.driver.serviceAccountName": "freshrank-spark",
        "spark.kubernetes.container.image": VALUES["image"],
        "spark.kubernetes.driver.podTemplateFile": tmp_path / "pod.yaml",
        "spark.kubernetes.driver.request.cores": "10m",
        "spark.kubernetes.executor.podTemplateFile": tmp_path / "pod.yaml",
    }
    (tmp_path / "spark-defaults.conf").write_text("".join(f"{key} {value}\n" for key, value in conf.items()))
    connection = {"host": f"k8s://{API}:443", "extra": {"deploy-mode": "cluster", "namespace": "ranking"}}
    monkeypatch.setenv("AIRFLOW_CONN_FRESHRANK_SPARK", json.dumps({"conn_type": "spark"} | connection))
    monkeypatch.setenv("KUBECONFIG", str(installed.cluster.config))
    monkeypatch.setenv("SPARK_CONF_DIR", str(tmp_path))
    monkeypatch.setenv("PATH", f"{sys.prefix}/bin:{os.environ['PATH']}")
    pipeline = Pipeline(
        tmp_path / "not shared.yaml", load_spec(installed.spec, {"name": "submitted"}), installed.settings
    )
    try:
        published = retraining_dag(pipeline).get_task("extract").execute(context(day=DAYS[0]))
    finally:
        print(installed.cluster.kubectl("logs", "--selector=spark-role=driver", "--tail=40"))
    dataset = pipeline.workspace.documents.require(DatasetVersion, published)
    assert pipeline.workspace.manifest(DAYS[0], dataset.revisions[DAYS[0]]).kept == ROWS
    assert installed.pods("spark-role=driver", "Succeeded")
