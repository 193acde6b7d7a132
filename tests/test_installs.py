"""The distributions, the registered model and the client, each in a fresh environment with only its needs."""

import json
import os
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import mlflow
import numpy as np
import pytest

from freshrank import __version__
from freshrank.evaluation.results import Probe
from freshrank.settings import Settings
from freshrank.spec.loading import load_spec
from freshrank.state.runs import Run
from tests.jobs.callers import serving
from tests.jobs.pipeline import Pipeline
from tests.waiting import until

pytestmark = pytest.mark.quality

PYFUNC = """
import importlib.util, json, sys, mlflow, pandas
assert not importlib.util.find_spec("freshrank")
print(json.dumps(mlflow.pyfunc.load_model(sys.argv[1]).predict(pandas.DataFrame(json.load(sys.stdin)))["click"].tolist()))
"""
CLIENT = """
import importlib.util, json, sys
from freshrank_client import Client
assert not any(map(importlib.util.find_spec, ("freshrank", "tensorflow", "pyspark", "airflow", "numpy")))
columns = json.load(sys.stdin)
rows = [dict(zip(columns, row)) for row in zip(*columns.values())]
print(json.dumps(Client(*sys.argv[1:], timeout=60).rank({}, rows).scores))
"""


class Served:
    def __init__(self, settings, address):
        self.pipeline, self.address = Pipeline(settings), address
        self.inputs = Run(self.pipeline.workspace, self.pipeline.run(0).run).require(Probe).inputs
        self.scores = self.pipeline.servers()[0].predict(self.inputs, ["click"])["click"]
        self.uri = f"models:/{self.pipeline.name}@champion"
        self.environment = os.environ | {"MLFLOW_TRACKING_URI": settings.mlflow_store}

    def agrees_with(self, scores):
        print(f"largest difference in {len(scores)} rows: {np.abs(np.subtract(scores, self.scores)).max():.1e}")
        np.testing.assert_allclose(scores, self.scores, atol=1e-5, rtol=0)

    def run(self, programs, *arguments):
        command = [programs / "python", "-I", "-c", *arguments]
        return json.loads(
            subprocess.check_output(command, input=json.dumps(self.inputs).encode(), env=self.environment)
        )


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with serving(Settings(home=tmp_path_factory.mktemp("home"))) as both:
        yield Served(*both)


def fresh_environment(folder, *requirements):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    install = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--python", folder / "bin/python"]
    subprocess.run([*install, *requirements], check=True)
    return folder / "bin"


def test_the_model_loads_and_serves_with_its_own_requirements_and_has_the_servers_bytes(served, tmp_path):
    files, settings = Path(mlflow.artifacts.download_artifacts(served.uri, dst_path=tmp_path)), served.pipeline.settings
    theirs = settings.serving_folder / "models" / served.pipeline.name / "1"
    for file in (theirs / "saved_model.pb", *(theirs / "variables").iterdir()):
        assert file.read_bytes() == (files / file.relative_to(theirs)).read_bytes()
    assert len(list((settings.home / "mlflow").rglob("variables.data*"))) == 1
    assert load_spec(files / "spec.yaml") == served.pipeline.spec

    programs = fresh_environment(tmp_path / "environment", "--requirement", files / "requirements.txt")
    served.agrees_with(served.run(programs, PYFUNC, served.uri))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [programs / "mlflow", "models", "serve", "-m", served.uri, "--env-manager=local", f"--port={port}"]
    environment = served.environment | {"PATH": f"{programs}:{os.environ['PATH']}"}
    rows = [dict(zip(served.inputs, row, strict=True)) for row in zip(*served.inputs.values(), strict=True)]

    def ask():
        with suppress(httpx.TransportError):
            return httpx.post(f"http://127.0.0.1:{port}/invocations", json={"dataframe_records": rows}, trust_env=False)

    with subprocess.Popen(command, env=environment, start_new_session=True) as server:
        try:
            served.agrees_with([each["click"] for each in until(ask).raise_for_status().json()["predictions"]])
        finally:
            os.killpg(server.pid, 15)


def test_the_model_is_a_spark_udf(served, spark):
    from pyspark.sql import functions as sql

    rows = spark.createDataFrame([*zip(*served.inputs.values(), strict=True)], list(served.inputs))
    scored = rows.select(mlflow.pyfunc.spark_udf(spark, served.uri, env_manager="local")(sql.struct(*served.inputs)))
    served.agrees_with([row[0] for row in scored.collect()])


def test_the_client_needs_no_framework(served, tmp_path):
    programs = fresh_environment(tmp_path, Path(__file__).parents[1] / "client")
    for url in (served.pipeline.settings.serving_url, f"grpc://{served.address}"):
        served.agrees_with(served.run(programs, CLIENT, url, served.pipeline.name))
    print(f"{sum(file.stat().st_size for file in (tmp_path / 'lib').rglob('*')) / 1e6:.0f} MB")


@pytest.mark.parametrize("source", ["wheels", "git"])
def test_both_distributions_install_outside_the_checkout_and_the_full_one_runs_the_demo(source, tmp_path):
    """The git URL gives what has been committed."""
    root = Path(__file__).parents[1]
    full, light = f"git+{root.as_uri()}", f"git+{root.as_uri()}#subdirectory=plugins"
    if source == "wheels":
        build = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", tmp_path]
        subprocess.run([*build, root, root / "plugins"], check=True)
        full, light = sorted(tmp_path.glob("*.whl"))
    options = {"cwd": tmp_path, "env": os.environ | {"FRESHRANK_HOME": str(tmp_path / "home")}, "text": True}
    programs = fresh_environment(tmp_path / "light", light)
    assert subprocess.check_output([programs / "freshrank", "--version"], **options) == f"freshrank {__version__}\n"
    programs = fresh_environment(tmp_path / "full", "--compile-bytecode", full)
    print(subprocess.check_output([programs / "freshrank", "demo"], **options))
    status = subprocess.check_output(
        [programs / "freshrank", "status", "home/pipelines/demo.yaml", "--json"], **options
    )
    assert json.loads(status)["live"]["version"] == 3
