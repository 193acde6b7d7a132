import csv

import mlflow
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import roc_auc_score

from freshrank.clients.registry import Registry
from freshrank.errors import InputError
from freshrank.periods import periods_between
from freshrank_jobs.cli.experiments import replay_days
from tests.builders import make_spec

pytestmark = pytest.mark.usefixtures("spark")
HOURS = periods_between("2026-03-10T22", "2026-03-11T01", hourly=True)


@pytest.fixture
def spec(tmp_path):
    """Hourly logs, each hour with items of its own, of which the next hour still shows half."""
    for number, hour in enumerate(HOURS):
        rng = np.random.default_rng(number)
        item = rng.integers(20 * number, 20 * number + 40, 3000)
        clicked = rng.random(3000) < np.where(item % 2, 0.7, 0.1)
        pq.write_table(pa.table({"item": item, "clicked": clicked}), tmp_path / f"{hour.replace('T', '_')}.parquet")
    logs = {"path": f"{tmp_path}/{{day}}_{{hour}}.parquet"}
    return make_spec(name="hourly", logs=logs, features={"categorical": ["item"]}, holdout={"min_rows": 300})


def test_a_replay_scores_each_period_with_the_model_before_it_and_touches_nothing_live(services, spec, capfd, tmp_path):
    replay_days(services, spec, HOURS[1:], full_retrain=False, scores=tmp_path / "out/scores.parquet")
    assert "pooled" in capfd.readouterr().out
    (folder,) = (services.home / "replays").iterdir()
    with (folder / "days.csv").open() as file:
        days = list(csv.DictReader(file))
    assert [(day["day"], day["model_day"], day["rows"]) for day in days] == [
        (hour, before, "3000")
        for before, hour in zip(HOURS, HOURS[1:], strict=False)  # noqa: RUF007
    ]
    assert days[0]["auc"] == days[0]["frozen_auc"]
    assert float(days[2]["auc"]) > 0.7 > 0.53 > float(days[2]["frozen_auc"])
    scores = pq.read_table(tmp_path / "out/scores.parquet").to_pandas()
    assert list(scores) == ["day", "group", "label", "score"]
    assert scores["group"].isna().all()
    by_day = [roc_auc_score(own["label"], own["score"]) for _, own in scores.groupby("day")]
    assert by_day == pytest.approx([float(day["auc"]) for day in days])

    assert not Registry(services, "hourly").has_versions()
    assert not list(services.storage.glob("*hourly*")) + list(services.storage.glob(".replay*"))
    client = mlflow.MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("hourly.replay").experiment_id])
    logged = client.get_metric_history(run.info.run_id, "next_day_auc")
    assert [metric.value for metric in logged] == [float(day["auc"]) for day in days]
    assert {artifact.path for artifact in client.list_artifacts(run.info.run_id)} == {"days.csv", "auc.html"}


def test_a_replay_needs_the_period_before_its_first(services, spec):
    with pytest.raises(InputError, match="starts with a run for the day before --from, 2026-03-10T21"):
        replay_days(services, spec, HOURS, full_retrain=False)
