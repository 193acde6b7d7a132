"""Work that Airflow sends to a machine which lacks the spec's file."""

import pytest

from freshrank import __version__
from freshrank.commands import CLI, Command
from freshrank.errors import InputError
from freshrank.pipelines import Pipeline, remote_arguments
from freshrank.settings import shipped
from freshrank.spec.loading import load_spec
from freshrank_jobs.remote.main import fetch_spec
from tests.builders import make_spec

AWKWARD = make_spec(
    logs={"path": "/logs/naïve \U0001f600/{day}", "where": "note != '$(HOME): #1\n'"},
    features={"categorical": ["no", "1e3", "2026-01-01"]},
    train={"learning_rate": 1e-5},
)


def sent(settings, spec):
    version, stored, *_ = remote_arguments(Pipeline(None, spec, settings), Command(CLI, [], "deploy"))
    return version.removeprefix("--version="), stored.removeprefix("--spec=")


@pytest.mark.parametrize("spec", [AWKWARD, *map(load_spec, sorted(shipped("include/pipelines").glob("*.yaml")))])
def test_the_spec_arrives_as_it_was_loaded(settings, spec, tmp_path, monkeypatch):
    monkeypatch.setenv("FRESHRANK_STORAGE", str(settings.storage))
    assert load_spec(fetch_spec(*sent(settings, spec), tmp_path)) == spec


def test_another_version_another_database_and_a_lack_of_storage_are_refused(settings, tmp_path, monkeypatch):
    version, stored = sent(settings, AWKWARD)
    with pytest.raises(InputError, match=f"Airflow has freshrank 9.0.0, and this image has freshrank {__version__}"):
        fetch_spec("9.0.0", stored, tmp_path)
    monkeypatch.setenv("FRESHRANK_HOME", str(tmp_path / "another"))
    with pytest.raises(InputError, match="Give both the same FRESHRANK_DATABASE_URL"):
        fetch_spec(version, stored, tmp_path)
    monkeypatch.setenv("FRESHRANK_HOME", str(settings.home))
    with pytest.raises(InputError, match="Give it FRESHRANK_BULK_STORAGE"):
        fetch_spec(version, stored, tmp_path)
