"""Servers that cannot see what a release has written. The embedded one freezes where TensorFlow Serving would."""

import pytest

from freshrank.errors import FreshrankError
from freshrank.settings import Settings
from freshrank_jobs.release import fleet
from freshrank_jobs.release.folder import ServingFolder
from freshrank_jobs.release.overrides import promote, roll_back
from freshrank_jobs.stages.runner import run_stage
from tests.jobs.callers import serving
from tests.jobs.pipeline import Pipeline

pytestmark = pytest.mark.faults


@pytest.fixture
def home(services, tmp_path):
    return Settings(home=tmp_path, mlflow_uri=services.mlflow_store)


def with_two_versions(settings):
    pipeline = Pipeline(settings)
    pipeline.run(0)
    pipeline.run(1)
    return pipeline


def test_a_wrong_mount_fails_that_release_and_every_pipeline_can_still_roll_back(home, monkeypatch, caplog):
    with serving(home) as (settings, _):
        ours, other = with_two_versions(settings), with_two_versions(settings)
        monkeypatch.setattr(fleet, "POLL_SECONDS", 4)
        ours.settings = wrong = settings.model_copy(update={"serving_mount": "/nowhere"})
        with ours.traffic() as reached, pytest.raises(FreshrankError, match=r"did not find .* FRESHRANK_SERVING_MOUNT"):
            ours.run(2)
        assert reached == {2}
        assert Pipeline(wrong).run(0).outcome == "promoted"
        assert "Check FRESHRANK_SERVING_MOUNT" in caplog.text
        for pipeline in (ours, other):
            roll_back(wrong, pipeline.spec, None, "ann", "clicks fell")
            assert (pipeline.live(), pipeline.on_disk()) == (1, ["1"])
        promote(settings, ours.spec, 3, "ann", "the mount is right again")
        assert ours.live() == 3
        assert "/nowhere" not in ServingFolder(settings).config_file.read_text()


def test_a_first_release_with_a_wrong_mount_says_to_restart_the_server_and_then_succeeds(home, monkeypatch):
    with serving(home) as (settings, _), monkeypatch.context() as patch:
        pipeline = Pipeline(settings.model_copy(update={"serving_mount": "/nowhere"}))
        context = pipeline.prepare(0)
        pipeline.servers()[0].answering()
        patch.setattr(fleet, "POLL_SECONDS", 4)
        with pytest.raises(FreshrankError, match=r"FRESHRANK_SERVING_MOUNT.* restart it"):
            run_stage("deploy", context)
    with serving(home) as (pipeline.settings, _):
        assert (pipeline.run(0).version, pipeline.live()) == (1, 1)


def test_a_server_that_polls_slowly_fails_releases_and_follows_the_next_rollback(home, monkeypatch):
    with serving(home) as (settings, _):
        ours, new = with_two_versions(settings), Pipeline(settings)
        ours.prepare(2)
        new.prepare(0)
    with serving(home, poll_seconds=12) as (settings, _):
        ours.settings = new.settings = settings
        monkeypatch.setattr(fleet, "POLL_SECONDS", 0.5)
        for pipeline, offset in ((ours, 2), (new, 0)):
            with pytest.raises(FreshrankError, match=r"did not find .* polls models.config .* every second"):
                pipeline.run(offset)
        # The server may have read of the new model just before it was taken out, and then waits for these files.
        assert new.on_disk() == ["1"]
        roll_back(settings, ours.spec, None, "ann", "clicks fell")
        assert (ours.live(), new.live()) == (1, None)
