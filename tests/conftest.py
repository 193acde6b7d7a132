import io
import logging
import os
import re
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings as hypothesis_settings
from tenacity import stop_after_attempt

from freshrank.settings import Settings
from tests.receivers import Pager, serving

# Set before anything imports Airflow, so that no test can touch the developer's own installation or services.
_scratch = tempfile.TemporaryDirectory(prefix="freshrank-tests-")
for _name in list(os.environ):
    if _name.startswith(("FRESHRANK_", "AIRFLOW", "MLFLOW_")) and not _name.startswith("FRESHRANK_TEST_"):
        del os.environ[_name]
os.environ |= {
    "AIRFLOW_HOME": f"{_scratch.name}/airflow",
    "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
    "FRESHRANK_HOME": f"{_scratch.name}/home",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "TF_CPP_MIN_LOG_LEVEL": "2",
}

hypothesis_settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
hypothesis_settings.load_profile("seeded")

# The commit of each release. What it stored, and what was written against it, must work with today's code.
RELEASES = "3619dd92ed988a7228673b816aa8c91f561bc699", "3647005c436ba2fc03968561a09d9828169dd5d1"
ROOT = Path(__file__).parents[1]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "services" in item.fixturenames or "end_to_end" in item.path.parts:
            item.add_marker("slow")
    # The longest files first, so that neither of two workers is left to finish one alone.
    items.sort(key=lambda item: ("end_to_end" not in item.path.parts, "jobs" not in item.path.parts))


@pytest.fixture
def settings(tmp_path):
    return Settings(home=tmp_path / "home")


@pytest.fixture(scope="session")
def spark():
    from freshrank_jobs.spark import local_session

    logging.getLogger("py4j").setLevel(logging.WARNING)  # It logs at exit, after pytest has closed its streams.
    return local_session(Settings(), input_bytes=0)


@pytest.fixture(scope="session")
def public_data():
    if not os.environ.get("FRESHRANK_TEST_DATA"):
        pytest.skip("FRESHRANK_TEST_DATA does not name a folder with the public data sets")
    return Path(os.environ["FRESHRANK_TEST_DATA"])


@pytest.fixture
def documented_network(tmp_path, monkeypatch):
    """The manual's custom network, importable as `documented_network`. Returns its file."""
    page = (Path(__file__).parents[1] / "docs/models.md").read_text()
    path = tmp_path / "documented_network.py"
    path.write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    monkeypatch.delitem(sys.modules, path.stem, raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    return path


@pytest.fixture
def pager(monkeypatch, tmp_path_factory):
    monkeypatch.setattr("freshrank.operations.incidents.MEMORY", tmp_path_factory.mktemp("memory"))
    monkeypatch.setattr("freshrank.operations.alerts.RETRIES", {"stop": stop_after_attempt(2)})
    with serving(Pager(refusals=0)) as pager:
        yield pager


@pytest.fixture
def paging(tmp_path, pager):
    """Settings whose alerts go to the pager."""
    return Settings(home=tmp_path / "home", alerts=pager.url, airflow_url="https://airflow.example/")


def files_of(commit, folder):
    with tarfile.open(fileobj=io.BytesIO(subprocess.check_output(["git", "archive", commit], cwd=ROOT))) as files:
        files.extractall(folder, filter="data")
    return folder


def python_of(release):
    """Return a function that runs Python with the packages of this folder in place of today's."""
    path = os.pathsep.join(str(release / each) for each in ("include", "models", "jobs", "plugins", "client", "."))

    def run(*arguments, **variables):
        environment = os.environ | variables | {"PYTHONPATH": path}
        return subprocess.check_output([sys.executable, "-P", *map(str, arguments)], env=environment, text=True)

    return run


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """The first release's files."""
    return files_of(RELEASES[0], tmp_path_factory.mktemp("released"))


@pytest.fixture(scope="session")
def released_python(released):
    return python_of(released)


@pytest.fixture(scope="session")
def second_release(tmp_path_factory):
    return files_of(RELEASES[1], tmp_path_factory.mktemp("released"))


@pytest.fixture(scope="session")
def second_release_python(second_release):
    return python_of(second_release)
