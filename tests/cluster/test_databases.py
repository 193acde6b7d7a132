"""The state on PostgreSQL and on MySQL."""

import os
import shutil
import subprocess
import sys

import pyarrow.parquet as pq
import pytest

from freshrank.clients.serving import ServingClient
from freshrank.periods import shifted
from freshrank.settings import Settings
from freshrank.state.journal import history
from freshrank.state.releases import ReleaseLog
from freshrank.state.workspace import open_workspace
from freshrank_jobs.release.folder import model_server
from tests.builders import DAY, STAGES, described_run, go_live
from tests.include.state_contract import StateContract
from tests.jobs.pipeline import ROW, Pipeline
from tests.jobs.races import Races
from tests.jobs.test_recovery import fresh_rows

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module", params=["postgres", "mysql"])
def database_url(request):
    return request.getfixturevalue(request.param)


class TestState(StateContract):
    @pytest.fixture
    def settings(self, tmp_path, database_url):
        return Settings(home=tmp_path, database_url=database_url)

    def test_the_history_in_sqlite_is_taken_along(self, settings):
        before = open_workspace(Settings(home=settings.home), "moved")
        release = go_live(before, DAY, run=described_run(before, DAY).name)
        after = open_workspace(settings, "moved")
        assert (history(after), ReleaseLog(after).live) == (history(before), release)


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    settings = Settings(home=tmp_path_factory.mktemp("services"))
    with model_server(settings) as url:
        yield settings.home, url


class TestRaces(Races):
    @pytest.fixture(params=["postgres", pytest.param("mysql", marks=pytest.mark.faults)])
    def pipeline(self, services, request):
        url = request.getfixturevalue(request.param)
        return Pipeline(Settings(home=services[0], serving_url=services[1], database_url=url))


@pytest.mark.faults  # In CI, the runs on Kubernetes show the same.
def test_with_postgresql_and_s3_each_stage_may_start_in_an_empty_home(postgres, s3, mlflow_server, tmp_path):
    spec, serving = tmp_path / "apart.yaml", Settings(home=tmp_path / "servers")
    spec.write_text(
        "name: apart\nlogs: {path: '{day}.parquet'}\nlabels: {click: _label_click}\n"
        "features: {categorical: [user, item], numeric: [price], multi: {tags: {}}}\n"
    )
    shared = {
        "FRESHRANK_DATABASE_URL": postgres,
        "FRESHRANK_BULK_STORAGE": f"{s3}/apart",
        "FRESHRANK_MLFLOW_URI": mlflow_server,
        "PYSPARK_PYTHON": sys.executable,
        "PYSPARK_SUBMIT_ARGS": "--master local[2] --conf spark.ui.enabled=false "
        "--conf spark.sql.shuffle.partitions=2 pyspark-shell",
        "SPARK_LOCAL_IP": "127.0.0.1",
    }
    with model_server(serving) as url:
        for offset in range(2):
            day, source = shifted(DAY, offset), ""
            pq.write_table(fresh_rows(offset), tmp_path / f"{day}.parquet")
            for stage in STAGES:
                own = {"FRESHRANK_HOME": str(home := tmp_path / f"{day}-{stage}")}
                if stage == "deploy":
                    own |= {"FRESHRANK_SERVING_FOLDER": str(serving.serving_folder), "FRESHRANK_SERVING_URL": url}
                command = [
                    sys.executable,
                    "-m",
                    "freshrank_jobs.stages.runner",
                    stage,
                    spec,
                    f"--day={day}",
                    f"--source={source}",
                ]
                source = subprocess.check_output(command, env=os.environ | shared | own, text=True).splitlines()[-1]
                shutil.rmtree(home, ignore_errors=True)
        assert ServingClient(url, "apart").answering() == 2
        assert 0 < ServingClient(url, "apart").predict(ROW, ["click"])["click"][0] < 1
    first, second = history(open_workspace(Settings(home=tmp_path / "empty", database_url=postgres), "apart"))
    assert (first.outcome, second.outcome, second.start) == ("promoted", "promoted", "Went on from version 1.")
    assert second.baseline_auc > 0.7  # The live model was found and scored too.
