"""What happens to stored state over the years: moves, restores, damage, deletions in MLflow's UI, and retention."""

import shutil
from datetime import UTC, datetime, timedelta

import mlflow
import numpy as np
import pytest

from freshrank.clients.registry import Registry
from freshrank.clients.serving import ServingClient
from freshrank.errors import DamagedError, FreshrankError, InputError, PermanentError, RefusedError
from freshrank.logs.source import Source
from freshrank.operations.retention import apply_retention
from freshrank.periods import shifted
from freshrank.settings import Settings
from freshrank.state import tables
from freshrank.state.releases import ReleaseLog
from freshrank.state.runs import Run
from freshrank_jobs.cli.status import read_status
from freshrank_jobs.release.folder import model_server, release_server
from freshrank_jobs.release.overrides import approve, roll_back
from freshrank_jobs.stages.runner import run_stage
from freshrank_jobs.training.served_model import as_served, from_any_copy
from freshrank_models.scorer import score
from tests.builders import DAY, shop_rows, with_column
from tests.jobs.pipeline import ROW, Pipeline

pytestmark = pytest.mark.state


def fresh_rows(offset):
    """A fifth of the items are new each day, so that a fresh model is clearly better than the one before."""
    rows = shop_rows(4000, offset)
    return with_column(rows, "item", [str(int(item) + 6 * offset) for item in rows["item"].to_pylist()])


def run_days(pipeline, *offsets, **sections):
    return [pipeline.run(offset, rows=fresh_rows(offset), **sections) for offset in offsets]


def served(settings, name):
    with model_server(settings) as url:
        return ServingClient(url, name).predict(ROW, ["click"])


def test_a_rolled_back_version_of_a_future_day_blocks_no_later_release(pipeline):
    run_days(pipeline, 0)
    assert pipeline.run(13_000, rows=fresh_rows(1)).outcome == "promoted"
    roll_back(pipeline.settings, pipeline.spec, None, "ann", "a typo in the date")
    (following,) = run_days(pipeline, 1)
    assert (following.outcome, following.start, pipeline.live()) == ("promoted", "Went on from version 1.", 3)
    with pytest.raises(InputError, match="2062-01-04 has not begun"):
        Source(pipeline.spec.logs).require("2062-01-04")


def test_a_day_that_a_rolled_back_version_was_first_to_learn_does_not_go_live_through_its_own_run(pipeline):
    run_days(pipeline, 0)
    under_way = pipeline.prepare(1, fresh_rows(1))
    run_days(pipeline, 2)
    roll_back(pipeline.settings, pipeline.spec, None, "ann", "clicks fell")
    with pytest.raises(PermanentError, match=f"{under_way.day} was excluded after this run had learnt it"):
        run_stage("deploy", under_way)
    with pytest.raises(RefusedError, match="version 3, the first to learn it, was rolled back"):
        pipeline.prepare(1, fresh_rows(1), stages=["plan"])
    assert pipeline.live() == 1


def test_a_live_version_whose_run_is_not_on_record_is_not_replaced_unjudged(pipeline):
    run_days(pipeline, 0)
    pipeline.workspace.database.update(tables.versions, has_plan=False)
    (second,) = run_days(pipeline, 1)
    assert second.outcome == "held"
    assert "The record of version 1's run is lost" in second.reason
    assert pipeline.live() == 1


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_a_damaged_live_checkpoint_costs_a_cold_start_and_the_gate_still_compares(pipeline, precision):
    table = {"serve_as": precision}
    (first,) = run_days(pipeline, 0, table=table)
    run = Run(pipeline.workspace, first.run)
    sound = score(as_served(run), run.workspace.records, run.plan.holdout).scores
    (run.checkpoint.folder / "table.npy").unlink()
    (run.checkpoint.folder / "table.npy").symlink_to("table.npy")  # The system's error does not condemn a checkpoint.
    with pytest.raises(FreshrankError, match="Check its disk"):
        as_served(run)
    (run.checkpoint.folder / "table.npy").unlink()
    (run.checkpoint.folder / "table.npy").write_bytes(b"")
    rebuilt = from_any_copy(run, 1, pipeline.settings)
    np.testing.assert_array_equal(score(rebuilt, run.workspace.records, run.plan.holdout).scores, sound)

    with pytest.raises(PermanentError, match=r"No run can go on from version 1.*Run the day again from `plan`"):
        run_days(pipeline, 1, table=table)
    (again,) = run_days(pipeline, 1, table=table)
    assert again.start == "Started cold: the checkpoint of version 1 is damaged."
    assert 0.75 < again.auc != again.baseline_auc > 0.75
    assert (again.outcome, pipeline.live()) == ("promoted", 2)


def test_with_no_copy_of_the_live_model_left_a_candidate_is_not_released_unjudged(pipeline):
    (first,) = run_days(pipeline, 0)
    shutil.rmtree(pipeline.workspace.root / "runs" / first.run)
    registry = Registry(pipeline.settings, pipeline.name)
    registry.remove_model(1)
    with pytest.raises(DamagedError, match="MLflow has no files for version 1"):
        registry.download(1, pipeline.workspace.root / "empty")
    (second,) = run_days(pipeline, 1)
    assert second.start == "Started cold: the checkpoint of version 1 is missing."
    assert (second.outcome, pipeline.live()) == ("held", 1)
    assert "Version 1 has been deleted, so it was not compared" in second.reason


@pytest.mark.parametrize("since", ["a release", "a release and its rollback", "a release by an older freshrank"])
def test_storage_that_is_restored_from_a_backup_catches_up_with_the_servers(services, tmp_path, since):
    pipeline = Pipeline(services.model_copy(update={"storage": tmp_path / "storage"}))
    run_days(pipeline, 0, 1)
    shutil.copytree(tmp_path / "storage", tmp_path / "backup")
    run_days(pipeline, 2)
    if since == "a release and its rollback":
        roll_back(pipeline.settings, pipeline.spec, None, "ann", "clicks fell")
    if since == "a release by an older freshrank":
        (services.serving_folder / f"releases/{pipeline.name}.json").unlink()
    serving = pipeline.live()
    shutil.rmtree(tmp_path / "storage")
    shutil.copytree(tmp_path / "backup", tmp_path / "storage")

    with pipeline.traffic() as reached:
        status = read_status(pipeline.settings, pipeline.spec)
        pipeline.prepare(2, fresh_rows(2), stages=[])
        (following,) = run_days(pipeline, 3)
        if serving == 3:  # The backup has no record of that version's run to compare with.
            assert pipeline.live() == 3
            approve(pipeline.settings, pipeline.spec, 4, "ann", "it is as good as version 2")
    assert status.live.version == serving == (2 if status.rolled_back else 3)
    assert following.outcome == ("held" if serving == 3 else "promoted")
    assert (following.start, pipeline.live()) == ("Went on from version 2.", 4)
    assert reached == {serving, 4}
    learnt = Run(pipeline.workspace, following.run).plan.coverage.learnt
    assert (shifted(DAY, 2) in learnt) == (serving == 3)


def test_deletions_in_mlflows_ui_and_a_long_reason_stop_nothing(pipeline):
    run_days(pipeline, 0, 1)
    client, (_, second) = mlflow.MlflowClient(), pipeline.registered()
    client.delete_run(second.run_id)
    roll_back(pipeline.settings, pipeline.spec, None, "ann", reason := "why " * 50_000)
    assert (pipeline.live(), pipeline.outcomes()) == (1, ["promoted", "rolled_back"])
    assert ReleaseLog(pipeline.workspace).live.reason == reason
    client.delete_experiment(client.get_experiment_by_name(pipeline.name).experiment_id)
    client.delete_model_version(pipeline.name, "1")
    assert [run.version for run in run_days(pipeline, 0)] == [1]
    assert [run.outcome for run in run_days(pipeline, 2)] == ["promoted"]
    assert pipeline.live() == 3


def test_retention_removes_mlflows_copies_but_not_those_that_a_rollback_or_an_alias_needs(pipeline, tmp_path):
    run_days(pipeline, 0, 1, 2, 3, 4, 5)
    mlflow.MlflowClient().set_registered_model_alias(pipeline.name, "audited", "1")
    settings = pipeline.settings.model_copy(update={"rollback_versions": 2})
    removed = apply_retention(settings, pipeline.spec, datetime.now(UTC) + timedelta(days=8))
    assert [each for each in removed if "MLflow" in str(each)] == ["MLflow's copy of version 2"]
    artifacts = settings.home / "mlflow/artifacts" / pipeline.name
    assert len(list(artifacts.rglob("saved_model.pb"))) == 5
    assert len(list(artifacts.rglob("report.html"))) == 6
    with pytest.raises(InputError, match="Retention has removed the files of version 2"):
        roll_back(settings, pipeline.spec, 2, "ann", "why not")
    assert pipeline.live() == 6
    roll_back(settings, pipeline.spec, 4, "ann", "why not")
    roll_back(settings, pipeline.spec, 1, "ann", "why not")
    assert pipeline.live() == 1


def test_a_healthy_server_is_not_blamed_for_another_error(tmp_path):
    with pytest.raises(InputError, match=r"^the caller's own$"), model_server(Settings(home=tmp_path)):
        raise InputError("the caller's own")


@pytest.mark.faults
def test_following_the_advice_of_a_server_that_cannot_start_keeps_the_other_pipelines(tmp_path):
    settings = Settings(home=tmp_path)
    broken, other = Pipeline(settings), Pipeline(settings)
    with model_server(settings) as url:
        for pipeline in (broken, other):
            pipeline.settings = settings.model_copy(update={"serving_url": url})
            run_days(pipeline, 0)
        before = [served(pipeline.settings, pipeline.name) for pipeline in (broken, other)]
    version = settings.serving_folder / "models" / broken.name / "1"
    (version / "saved_model.pb").write_bytes(b"")
    with pytest.raises(PermanentError, match=f"{broken.name} version 1.* Empty that model's own folder"):
        served(settings, broken.name)
    shutil.rmtree(version)
    broken.settings = settings
    run_days(broken, 0)
    assert [served(settings, pipeline.name) for pipeline in (broken, other)] == before


def test_a_release_that_serves_itself_notices_damaged_weights_that_it_does_not_ask_for(tmp_path):
    run_days(pipeline := Pipeline(Settings(home=tmp_path)), 0)
    (weights,) = (pipeline.settings.serving_folder / "models" / pipeline.name).glob("1/variables/variables.data*")
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(PermanentError, match="cannot start"), release_server(pipeline.settings):
        pass
