import runpy

import pytest

from freshrank.pipelines import find_pipelines
from freshrank.settings import load_settings, shipped
from tests.dags.contexts import SPEC


@pytest.fixture
def dag(tmp_path, monkeypatch, pager):
    monkeypatch.setenv("FRESHRANK_ALERTS", pager.url)
    (tmp_path / "shop.yaml").write_text(SPEC)
    monkeypatch.setenv("FRESHRANK_HOME", str(tmp_path))
    monkeypatch.setenv("FRESHRANK_PIPELINES", str(tmp_path))
    monkeypatch.setenv("FRESHRANK_TRAIN_QUEUE", "a100")
    monkeypatch.setenv("FRESHRANK_TRAIN_EXECUTOR_CONFIG", '{"gpus": 1}')
    monkeypatch.setenv("FRESHRANK_SPARK_CONN_ID", "cluster")
    module = runpy.run_path(str(shipped("dags") / "retrain.py"))
    return module["retraining_dag"](*find_pipelines(load_settings())[0])
