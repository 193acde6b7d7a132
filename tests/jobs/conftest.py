import shutil

import pytest

from freshrank.clients.registry import Registry
from freshrank.settings import Settings
from freshrank_jobs.release.folder import model_server
from tests.jobs.pipeline import Pipeline


@pytest.fixture(scope="session")
def services(tmp_path_factory):
    """One MLflow database and one model server. Tests keep apart by naming their pipelines differently."""
    settings = Settings(home=tmp_path_factory.mktemp("services"))
    with model_server(settings) as url:
        Registry(settings, "any")
        yield settings.model_copy(update={"serving_url": url})
    shutil.rmtree(settings.home)


@pytest.fixture
def pipeline(services):
    return Pipeline(services)
