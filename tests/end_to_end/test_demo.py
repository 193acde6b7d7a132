"""The demo, and then what can go wrong while its model is live."""

import getpass
import re
import shlex
import signal
import subprocess
import sys
from importlib import metadata

import httpx
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import roc_auc_score

from freshrank.settings import Settings
from freshrank_jobs.local.airflow import LocalAirflow
from freshrank_jobs.release.folder import ServingFolder
from tests.builders import shop_rows


@pytest.fixture(scope="module")
def demo(freshrank):
    return freshrank("demo")


@pytest.fixture
def spec(freshrank, demo):
    """The demo's spec. Whatever the test does, what is live must not change."""
    path = freshrank.home / "demo/pipeline.yaml"
    folder = ServingFolder(Settings(home=freshrank.home))
    before = folder.entry("demo")
    yield path
    assert folder.entry("demo") == before


def test_the_demo_shows_progress_verdicts_a_prediction_and_what_to_try(freshrank, demo, spec):
    assert demo.stderr.count("training") == 3
    assert re.findall(r"(\S+): (promoted version \d)", demo.stdout)[-1] == ("2026-01-03", "promoted version 3")
    assert "Went on from version 2." in demo.stdout
    first, _, last = map(float, re.findall(r"post \d+  served: (\S+)", demo.stdout))
    assert first > last
    suggested = [
        shlex.split(line)[1:]
        for line in demo.stdout.partition("What to try next")[2].splitlines()
        if line[:4] == "    "
    ]
    assert ["status", str(spec)] in suggested

    truth = pq.read_table(freshrank.home / "demo/logs/dt=2026-01-03")
    best = roc_auc_score(truth["clicked"], truth["p_click"])
    assert best - 0.08 < freshrank.status(spec)["runs"][2]["auc"] < best + 0.02


def test_serve_answers_until_it_is_stopped_and_other_commands_use_it(freshrank, spec):
    with subprocess.Popen(
        [freshrank.program, "serve", "--port=0", "--grpc-port=0"],
        env=freshrank.environment,
        stderr=subprocess.PIPE,
        text=True,
    ) as server:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+", server.stderr.readline())[0]
            row = dict.fromkeys(["user_id", "post_id", "author_id", "topic", "device", "tags"], "")
            body = {"instances": [row | {"age_minutes": 5, "followers": 100}]}
            reply = httpx.post(f"{url}/v1/models/demo/labels/stable:predict", json=body, timeout=120, trust_env=False)
            assert reply.json()["predictions"][0].keys() == {"click", "like"}
            assert f"already up, at {url}" in freshrank("serve", expect=1).stderr
        finally:
            server.send_signal(signal.SIGINT)
        assert "Traceback" not in server.stderr.read()


def test_a_wrong_spec_or_day_exits_2_before_airflow_starts(freshrank, spec):
    wrong = spec.with_name("wrong.yaml")
    wrong.write_text(spec.read_text().replace("numeric:", "numerics:"))
    (message,) = freshrank("run", wrong, "--day", "2026-01-04", expect=2).stderr.splitlines()
    assert "Did you mean 'numeric'?" in message
    assert "YYYY-MM-DD" in freshrank("run", spec, "--day", "yesterday", expect=2).stderr
    assert "Swap" in freshrank("run", spec, "--day", "2026-01-04", "--to", "2026-01-01", expect=2).stderr


def test_a_missing_day_exits_2_and_is_on_record(freshrank, spec):
    message = freshrank("run", spec, "--day", "2026-02-01", "--to", "2026-02-02", expect=2).stderr.splitlines()[-1]
    assert "no logs for 2026-02-01" in message
    last = freshrank.status(spec)["runs"][-1]
    assert (last["day"], last["outcome"], last["reason"]) == ("2026-02-01", "failed", message)


@pytest.mark.faults
def test_a_missing_column_exits_2(freshrank, spec):
    wrong = spec.with_name("column.yaml")
    wrong.write_text(spec.read_text().replace("device]", "devise]"))
    assert "Did you mean 'device'?" in freshrank("run", wrong, "--day", "2026-01-01", expect=2).stderr


@pytest.mark.faults
def test_no_java_exits_1_where_the_spec_needs_sparks_sql(freshrank, spec, tmp_path):
    with_sql = spec.with_name("sql.yaml")
    with_sql.write_text(spec.read_text().replace("logs:\n", "logs:\n  where: levenshtein(device, 'tv') > 0\n", 1))
    failed = freshrank("run", with_sql, "--day", "2026-01-04", expect=1, JAVA_HOME=str(tmp_path))
    assert failed.stderr.splitlines()[-1].startswith("Spark needs Java 17")


@pytest.mark.faults
def test_a_damaged_shard_exits_1_before_training(freshrank, spec):
    shard = next((freshrank.home / "storage/demo/records/2026-01-03").glob("*/03-*.tfrecord.gz"))
    whole = shard.read_bytes()
    shard.write_bytes(whole[:-10])
    failed = freshrank("run", spec, "--day", "2026-01-03", expect=1)
    shard.write_bytes(whole)
    assert shard.name in failed.stderr
    assert "training" not in failed.stderr


@pytest.mark.faults
def test_an_excluded_hour_is_refused_until_it_is_readmitted_and_a_full_retrain_says_so(freshrank, tmp_path):
    first, second = "2026-01-01T23", "2026-01-02T00"
    for seed, hour in enumerate((first, second)):
        pq.write_table(shop_rows(5000, seed), tmp_path / f"{hour}.parquet")
    spec = tmp_path / "hourly.yaml"
    spec.write_text(
        "name: hourly\nlogs: {path: '{day}T{hour}.parquet'}\nlabels: {click: _label_click}\n"
        "features: {categorical: [user, item]}"
    )
    freshrank("exclude", spec, "--day", second, "--reason", "[red]bots")
    assert "[red]bots" in freshrank("run", spec, "--day", first, "--to", second, expect=3).stdout
    assert "is excluded" in freshrank("readmit", spec, "--day", first, "--reason", "x", expect=2).stderr
    freshrank("readmit", spec, "--day", "2026-01-01", "--to", "2026-01-09", "--reason", "people")
    assert "Started cold: a full retrain" in freshrank("run", spec, "--day", second, "--full").stdout
    status = freshrank.status(spec)
    assert [run["outcome"] for run in status["runs"]] == ["promoted", "refused", "promoted"]
    assert [(entry["action"], entry["by"]) for entry in status["quarantine"]] == [
        (action, getpass.getuser()) for action in ("exclude", "readmit")
    ]


def test_the_version_is_the_packages(freshrank):
    assert freshrank("--version").stdout == f"freshrank {metadata.version('freshrank')}\n"


def test_simulate_takes_its_options(freshrank, tmp_path):
    options = ["--day", "2020-02-28", "--to", "2020-03-01", "--rows", 9, "--workload", "reference", "--seed", 4]
    assert freshrank("simulate", tmp_path, *options).stdout == f"{tmp_path}/pipeline.yaml\n"
    assert pq.read_table(tmp_path / "logs").shape == (27, 43)


def test_a_rollback_and_a_promotion_are_on_record(freshrank, spec):
    assert "version 2, of 2026-01-02, is live" in freshrank("rollback", spec, "--reason=odd scores").stdout
    assert "--reason is empty" in freshrank("promote", spec, 3, "--reason", " ", expect=2).stderr
    assert "has 1." in freshrank("rollback", spec, "--to", 3, expect=2).stderr
    assert "version 3, of 2026-01-03, is live" in freshrank("promote", spec, 3, "--reason=sound", "--by=a bot").stdout
    assert [(entry["action"], entry["by"], entry["reason"]) for entry in freshrank.status(spec)["overrides"]] == [
        ("rollback", getpass.getuser(), "odd scores"),
        ("promote", "a bot", "sound"),
    ]


def test_airflow_refreshes_the_live_model_even_though_its_spec_has_changed_since(freshrank, demo):
    spec = freshrank.home / "demo/hourly.yaml"
    spec.write_text(spec.with_name("pipeline.yaml").read_text() + "  refresh: 1h\n")
    environment = LocalAirflow(Settings(home=freshrank.home), spec).environment
    command = [sys.executable, "-P", "-m", "freshrank_airflow.attended", "refresh_demo"]
    done = subprocess.run(command, env=environment, cwd=freshrank.home, input="{}", capture_output=True, text=True)
    live = freshrank.status(spec)["live"]
    assert live["features_as_of"] == "2026-01-05T00:00:00Z", done.stderr[-5000:]
    assert live["version"] == 3
