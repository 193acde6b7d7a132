"""A home that the released commit made, opened with today's code."""

import json
import shutil
import subprocess
import sys
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pytest

from freshrank.clients.serving import ServingClient
from freshrank.errors import RefusedError
from freshrank.operations.incidents import Incidents
from freshrank.operations.retention import apply_retention
from freshrank.settings import Settings
from freshrank.spec.loading import load_spec
from freshrank.state.journal import history
from freshrank.state.releases import ReleaseLog
from freshrank.state.runs import Run, Versions, lineage_before
from freshrank.state.workspace import open_workspace
from freshrank_jobs.release.folder import model_server
from freshrank_jobs.release.overrides import roll_back
from freshrank_jobs.training.served_model import as_served
from freshrank_models.export import load_export
from freshrank_models.scorer import score
from tests.terminal import Terminal
from tests.upgrade.make_held_home import run_day

pytestmark = pytest.mark.state

KILLED_IMPORT = """
import itertools, os, signal, sys
import sqlalchemy as sa
from freshrank.settings import Settings
from freshrank.state.workspace import open_workspace
import alembic.command

def attempt(last):
    count = itertools.count()
    for event in ("before_cursor_execute", "commit"):
        sa.event.listen(sa.Engine, event, lambda *_: next(count) == last and os.kill(os.getpid(), signal.SIGKILL))
    open_workspace(Settings(), "shop")
    os._exit(0)

# Each attempt starts from what the last one left, and is killed one statement later.
for last in itertools.count():
    if not (child := os.fork()):
        attempt(last)
    if (code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) != -signal.SIGKILL:
        print(last)
        sys.exit(code)
"""


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def served(settings, name, request):
    server = ServingClient(settings.serving_url, name)
    return str(server.answering()), server.predict(request, ["click"])["click"]


@contextmanager
def serving(home):
    with model_server(Settings(home=home)) as url:
        yield Settings(home=home, serving_url=url)


def assert_same_status(old, name):
    then = json.loads(old.status[name])
    then["overrides"] = [override | {"keeps_days": False} for override in then["overrides"]]
    then["runs"] = [run | {"rows": run["rows"] | {"duplicates": 0}} for run in then["runs"]]
    assert old.freshrank.status(getattr(old, name)) == then


def test_the_home_holds_what_the_other_tests_rely_on(old):
    shop = json.loads(old.status["shop"])
    assert [run["outcome"] for run in shop["runs"]] == ["promoted", "promoted", "refused", "promoted", "promoted"]
    assert (shop["live"]["version"], shop["rolled_back"]) == (4, [5])
    assert [entry["day"] for entry in shop["quarantine"]] == ["2026-03-06", "2026-03-05"]
    assert not (old.home / "storage/state.db").exists()


def test_status_scores_and_incidents_are_unchanged_and_the_old_files_are_kept(old):
    before = files_in(old.home / "storage")
    with serving(old.home) as settings:
        for name in ("shop", "news"):
            assert_same_status(old, name)
            version, scores = served(settings, name, old.request)
            assert scores == old.scores[name][version]
    assert [each.alert.kind for each in Incidents.of(settings, "shop").unresolved()] == ["rollback"]
    assert [each.alert.kind for each in Incidents.of(settings, "news").unresolved()] == ["task-failed"]
    assert files_in(old.home / "storage").items() >= before.items()


def test_every_released_export_can_stand_in_for_its_checkpoint(old):
    for name in ("shop", "news"):
        workspace = open_workspace(Settings(home=old.home), name)
        run = Run(workspace, ReleaseLog(workspace).live.run)
        rankers = as_served(run), load_export(run.export.folder, run.plan.columns, run.plan.spec.model)
        np.testing.assert_array_equal(*(score(each, workspace.records, run.plan.holdout).scores for each in rankers))


@pytest.mark.usefixtures("spark")
def test_the_next_day_starts_warm_from_the_old_records_and_old_versions_still_serve_after_retention(old):
    with serving(old.home) as settings:
        context = run_day(settings, old.shop, "2026-03-07")
        workspace, plan = context.workspace, context.run().plan
        assert (history(workspace)[-1].outcome, plan.start) == ("promoted", "Went on from version 4.")
        assert plan.coverage.skipped == {"2026-03-05": "quarantine", "2026-03-06": "quarantine"}
        records = {blob.name.split("/")[1]: blob for blob in workspace.blobs.find("records/*/" + "?" * 16)}
        assert len(workspace.blobs.find("records/*/" + "?" * 16)) == len(records)
        assert Incidents.of(settings, "shop").unresolved() == []

        # The same work has the same name as it had, so it makes no second version.
        assert Versions(workspace).of_run(run_day(settings, old.shop, "2026-03-02").source).number == 2

        strict = settings.model_copy(update={"rollback_versions": 1})
        apply_retention(strict, context.spec, datetime.now(UTC) + timedelta(days=30))
        kept = [Versions(workspace).get(number).model for number in range(1, 6)]
        assert kept == ["pinned", "pinned", "removed", "pinned", "removed"]
        roll_back(settings, context.spec, 1, "ann", "why not")
        assert served(settings, "shop", old.request) == ("1", old.scores["shop"]["1"])


@pytest.mark.usefixtures("spark")
def test_a_moved_home_serves_rolls_back_and_runs_without_its_old_path(old, tmp_path):
    home = Path(shutil.move(old.home, tmp_path / "moved home"))
    with serving(home) as settings:
        assert served(settings, "shop", old.request) == ("4", old.scores["shop"]["4"])
        for export in open_workspace(settings, "shop").blobs.find("runs/*/export"):
            export.discard()  # So that the rollback needs MLflow's copy.
        roll_back(settings, load_spec(old.shop), 1, "ann", "why not")
        assert served(settings, "shop", old.request) == ("1", old.scores["shop"]["1"])
        assert served(settings, "news", old.request) == ("1", old.scores["news"]["1"])
    assert "promoted version 2" in Terminal(home)("run", old.news, "--day=2026-03-03").stdout
    assert not old.home.exists()


@pytest.mark.faults
def test_a_kill_before_any_statement_of_the_import_loses_nothing(old):
    before = files_in(old.home / "storage")
    done = subprocess.run(
        [sys.executable, "-c", KILLED_IMPORT], env=old.freshrank.environment, capture_output=True, check=True
    )
    print(int(done.stdout), "kills")
    assert int(done.stdout) > 200
    assert_same_status(old, "shop")
    assert files_in(old.home / "storage").items() >= before.items()


@pytest.mark.usefixtures("spark")
@pytest.mark.parametrize("mishap", ["emptied", "deleted"])
def test_a_rolled_back_model_stays_out_when_the_last_release_file_is_lost(old, mishap):
    last = max((old.home / "storage/shop/releases").iterdir())
    if mishap == "emptied":
        last.write_text("")
        shutil.rmtree(old.home / "serving")  # The import must get it right unaided.
    else:
        last.unlink()
    status = old.freshrank.status(old.shop)
    assert (status["live"]["version"], status["rolled_back"]) == (4, [5])
    with pytest.raises(RefusedError, match="version 5, the first to learn it, was rolled back"):
        run_day(Settings(home=old.home), old.shop, "2026-03-05")


def test_a_damaged_registration_does_not_cost_the_live_version_its_place_as_baseline(old):
    live = next(run["run"] for run in json.loads(old.status["shop"])["runs"] if run["version"] == 4)
    (old.home / "storage/shop/runs" / live / "registration.json").write_text("")
    assert lineage_before(open_workspace(Settings(home=old.home), "shop"), "2026-03-07").baseline.version.number == 4


def test_a_damaged_entry_in_the_middle_is_worked_out_from_the_release_that_follows(old):
    """Version 4 is made to have faced version 1, as it would have after `rollback --to 1`."""
    root, runs = (
        old.home / "storage/shop",
        {run["version"]: run["run"] for run in json.loads(old.status["shop"])["runs"]},
    )
    plan = root / "runs" / runs[4] / "plan.json"
    plan.write_text(json.dumps(json.loads(plan.read_text()) | {"rival": {"version": 1, "run": runs[1]}}))
    for path in sorted((root / "releases").iterdir(), reverse=True)[:3]:
        path.rename(path.with_stem(f"{int(path.stem) + 1:08}"))
    (root / "releases/00000003.json").write_text("")
    assert old.freshrank.status(old.shop)["rolled_back"] == [2, 5]


def test_the_import_leaves_mlflow_little_to_be_told(old):
    unmirrored = Versions(open_workspace(Settings(home=old.home), "shop")).unmirrored()
    assert [version.number for version in unmirrored] == [4, 5]


def test_a_damaged_exclusion_stops_the_import_until_it_is_restored(old):
    (decision,) = (old.home / "storage/shop/quarantine").iterdir()
    content = decision.read_text()
    decision.write_text("")
    assert "It excluded or readmitted a day" in old.freshrank("status", old.shop, expect=1).stderr
    decision.write_text(content)
    assert_same_status(old, "shop")
