import pytest

import freshrank_airflow  # Not its factories: Airflow, loaded this early, closes the streams of pytest.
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
    (dag,) = freshrank_airflow.retraining_dags()
    return dag
