"""The environment that `make light-airflow` builds: Airflow 3.3.0, and then the light install under its versions."""

import re
import subprocess
from importlib import metadata
from importlib.util import cache_from_source
from pathlib import Path

import pytest

from tests.cluster.servers import TOOLS
from tests.kubernetes.deployment import LIGHT

pytestmark = pytest.mark.kubernetes
IMPORT_ALL = """
import importlib, pkgutil, freshrank_airflow
for module in pkgutil.walk_packages(freshrank_airflow.__path__, "freshrank_airflow."):
    if not module.name.endswith((".spark", "pages.app")):
        importlib.import_module(module.name)
"""


def plain(name):
    return re.sub(r"[._]", "-", name).lower()


def megabytes(distributions):
    """Return the size of their own files, and that of the bytecode which an installer or Python makes of them."""
    files = {file.locate() for each in distributions for file in each.files if file.suffix != ".pyc"}
    bytecode = {Path(cache_from_source(file)) for file in files if file.suffix == ".py"}
    return [sum(file.stat().st_size for file in group if file.exists()) / 1e6 for group in (files, bytecode)]


def test_it_adds_little_and_no_framework():
    alone = {plain(line.partition("==")[0]) for line in (TOOLS / "airflow/alone.txt").read_text().split()}
    installed = list(metadata.distributions(path=list(map(str, TOOLS.glob("airflow/lib/*/site-packages")))))
    assert not {"tensorflow", "pyspark", "pyspark-client", "mlflow", "numpy"} & {plain(each.name) for each in installed}
    added = [each for each in installed if plain(each.name) not in alone]
    clients = [each for each in added if plain(each.name) in ("kubernetes", "kubernetes-asyncio")]
    (files, bytecode), theirs = megabytes(added), sum(megabytes(clients))
    print(
        f"It adds {files:.0f} MB, and {bytecode:.0f} of bytecode. Kubernetes' two clients are {theirs:.0f} of all that."
    )
    assert files < 150
    assert files + bytecode - theirs < 40


def test_every_module_loads_but_that_for_spark_submit(tmp_path):
    """The pages load only in the API server, where test_runs.py opens them."""
    environment = {"HOME": str(tmp_path), "PATH": str(LIGHT)}
    subprocess.run([LIGHT / "python", "-c", IMPORT_ALL], env=environment, cwd=tmp_path, check=True)
    factory = [LIGHT / "python", "-c", "import freshrank_airflow; freshrank_airflow.retraining_dags()"]
    refusal = subprocess.run(factory, env=environment, cwd=tmp_path, capture_output=True, text=True).stderr
    assert "Set FRESHRANK_PODS, or install freshrank" in refusal
