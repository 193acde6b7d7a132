import json
import sqlite3
import subprocess
from contextlib import closing

import mlflow
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from freshrank.clients.registry import Registry
from freshrank.errors import InputError
from freshrank.periods import periods_between
from freshrank.spec.loading import load_spec
from freshrank.state.experiments import Experiment
from freshrank_jobs.cli.experiments import compare_variants, tune_spec
from freshrank_jobs.experiments import lab, search
from freshrank_jobs.local.airflow import LocalAirflow, airflow_command

DAYS = periods_between("2026-03-10", "2026-03-12", hourly=False)
SPEC = """\
name: NAME  # kept
logs: {path: "{day}.parquet"}
labels: {click: clicked}
features: {categorical: [item, "<b>$os$"]}
model: {kind: wide}
train: {epochs: 1}
"""


@pytest.fixture
def spec(tmp_path):
    """Clicks follow the item, the page, and the pair of the two."""
    for number, day in enumerate(DAYS):
        rng = np.random.default_rng(number)
        item, os, page = rng.integers(0, 10, (3, 8000))
        logits = 0.6 * (-1) ** item + 0.6 * (-1) ** page + 0.8 * (-1) ** (item // 2 + page // 2)
        rows = {"item": item, "<b>$os$": os, "page": page, "clicked": rng.random(8000) < 1 / (1 + np.exp(-logits))}
        pq.write_table(pa.table(rows), tmp_path / f"{day}.parquet")
    (tmp_path / "shop.yaml").write_text(SPEC.replace("NAME", tmp_path.name))
    return tmp_path / "shop.yaml"


@pytest.mark.usefixtures("spark")
def test_variants_are_compared_day_by_day_and_nothing_live_is_touched(services, spec, capfd, monkeypatch):
    extractions, extract = [], lab.extract_days
    monkeypatch.setattr(lab, "extract_days", lambda *given: extractions.append(given) or extract(*given))
    changes = ["features.categorical=[item, page, <b>$os$]", "train.seed=1", "gate.min_auc=0.99"]
    compare_variants(services, Experiment.comparison([spec], changes, *DAYS[1:]), as_json=True)
    printed = capfd.readouterr()
    found = json.loads(printed.out)
    _, richer, reseeded, refused = found["variants"]
    assert found["winner"] == changes[0]
    assert richer["low"] > 0.1  # It takes the cross, which was found unaided.
    assert [(day["day"], day["rows"]) for day in richer["days"]] == [(day, 8000) for day in DAYS[1:]]
    assert reseeded["low"] <= 0 <= reseeded["high"]
    assert "short of the floor" in refused["problem"]
    assert len(extractions) == 2
    assert f"{richer['gain']:+.4f}" in printed.err

    name = load_spec(spec).name
    assert not Registry(services, name).has_versions()
    assert not [*services.storage.glob(name), *services.storage.glob(f".experiments/{name}/*")]
    runs = mlflow.search_runs(experiment_names=[f"{name}.experiments"], output_format="list")
    (parent,) = (run for run in runs if "mlflow.parentRunId" not in run.data.tags)
    assert {run.info.run_name for run in runs if run is not parent} == {"shop", *changes}
    page = mlflow.artifacts.load_text(f"{parent.info.artifact_uri}/report.html")
    assert "&lt;b&gt;$os$" in page
    assert "<b>" not in page


@pytest.mark.faults
@pytest.mark.usefixtures("spark")
def test_a_search_resumes_and_prints_a_spec_that_is_judged_on_later_days(services, spec, capfd, monkeypatch):
    spec.write_text(spec.read_text().replace("epochs: 1", "epochs: 1, embedding_rate: 1.5"))
    experiment, scored, scored_days = Experiment.search(spec, 3, *DAYS[1:]), [], lab.Lab.scored_days

    def watched(self, own, days):
        scored.append(list(days))
        if len(scored) == 2:
            raise KeyboardInterrupt
        return scored_days(self, own, days)

    monkeypatch.setattr(lab.Lab, "scored_days", watched)
    with pytest.raises(KeyboardInterrupt):
        tune_spec(services, experiment)
    assert [each.number for each in search.tried(lab.Lab(services, experiment.folder(services), print))] == [1]
    tune_spec(services, experiment)
    printed = capfd.readouterr()
    assert scored[:5] == [DAYS[1:2]] * 4 + [DAYS[1:]]
    assert "1 of 1" in printed.err
    assert "Trial 3 of 3" in printed.err
    assert "# kept" in printed.out
    spec.write_text(printed.out)
    assert load_spec(spec).train.embedding_rate < 1


@pytest.mark.faults
@pytest.mark.parametrize(
    ("form", "runs"),
    [
        ({"changes": ["model.kind=dcn"]}, {"shop", "model.kind=dcn"}),
        ({"action": "tune", "trials": 2}, {"tuned", "trial 2"}),
    ],
    ids=["compare", "tune"],
)
def test_the_dag_maps_a_task_to_each_replay(settings, spec, form, runs):
    name, airflow = load_spec(spec).name, LocalAirflow(settings, spec)
    airflow.prepare()
    conf = json.dumps(form | {"first_day": DAYS[1], "last_day": DAYS[2]})
    command = airflow_command("dags", "test", f"experiment_{name}", "--conf", conf)
    done = subprocess.run(command, env=airflow.environment, text=True, capture_output=True)
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-2000:]
    with closing(sqlite3.connect(settings.home / "airflow/airflow.db")) as database:
        mapped = database.execute(
            "select map_index, pool, state from task_instance where task_id = 'replay'"
        ).fetchall()
    assert sorted(mapped) == [(0, "gpu", "success"), (1, "gpu", "success")]
    Registry(settings, name)
    logged = mlflow.search_runs(experiment_names=[f"{name}.experiments"], output_format="list")
    assert runs <= {run.info.run_name for run in logged}


@pytest.mark.parametrize(
    ("changes", "says"),
    [
        ([], "nothing to compare with"),
        (["model.kind"], "is not KEY=VALUE"),
        (["model.knd=dcn"], "With model.knd=dcn: .* Did you mean 'kind'"),
        (["train.dropout=[1"], "not valid YAML"),
        (["name.first=a"], "name has no keys"),
        (["logs.timezone=Asia/Tokyo"], "other time settings"),
    ],
)
def test_a_wrong_change_is_refused_before_any_work(spec, changes, says):
    with pytest.raises(InputError, match=says):
        Experiment.comparison([spec], changes, *DAYS[1:])


def test_a_search_needs_a_day_to_be_judged_on(spec):
    with pytest.raises(InputError, match="two days or more"):
        Experiment.search(spec, 5, DAYS[1], DAYS[1])


def test_the_first_day_of_the_logs_cannot_be_scored_and_the_advice_works(spec):
    with pytest.raises(InputError, match=f"Start from {DAYS[1]} or later"):
        Experiment.search(spec, 5, DAYS[0], DAYS[2]).require_logs()
    Experiment.search(spec, 5, DAYS[1], DAYS[2]).require_logs()
