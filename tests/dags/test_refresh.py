import pytest
from airflow.sdk.exceptions import AirflowSkipException
from airflow.serialization.serialized_objects import DagSerialization

import freshrank_airflow

SPEC = """
name: shop
logs: {path: "/logs/{day}", time: at, timezone: Asia/Tokyo}
labels: {click: clicked}
features: {categorical: [item], counters: {stats: {by: item}}, refresh: 30m}
"""


def test_a_spec_with_a_refresh_gets_a_light_dag_that_is_skipped_while_nothing_is_live(dag, tmp_path):
    (tmp_path / "shop.yaml").write_text(SPEC)
    _, refresh = freshrank_airflow.retraining_dags()
    assert [(task.task_id, task.pool) for task in refresh.topological_sort()] == [
        ("snapshot", "default_pool"),
        ("release", "default_pool"),
    ]
    stored = DagSerialization.from_dict(DagSerialization.to_dict(refresh))
    assert stored.dag_id == "refresh_shop"
    assert stored.timetable.summary == "5 * * * *, 35 * * * *"
    with pytest.raises(AirflowSkipException):
        (task := refresh.get_task("snapshot"))._pre_execute_hook({"task": task})
