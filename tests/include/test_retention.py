import os
import subprocess
import sys
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from freshrank.lifecycle.plan import Baseline, DatasetVersion
from freshrank.lifecycle.versions import Version
from freshrank.operations.retention import apply_retention
from freshrank.state.journal import history
from freshrank.state.runs import Outcome, Retirement, Versions
from freshrank.state.workspace import open_workspace
from tests.builders import described_run, go_live, make_spec


@pytest.fixture
def workspace(settings):
    return open_workspace(settings, "shop")


@pytest.fixture
def tidied(settings, workspace):
    """Applies retention so many days from now, and gives the days of the checkpoints and the records that are left."""

    def apply(days_later):
        apply_retention(settings, make_spec(), datetime.now(UTC) + timedelta(days=days_later))
        days = (int(path.parent.name[8:10]) for path in workspace.root.glob("runs/*/checkpoint"))
        return sorted(days), sorted(int(path.parent.name[8:]) for path in workspace.root.glob("records/*/r"))

    return apply


def eight_days(workspace):
    """Each is live in its turn, and the second is the best baseline of the last."""
    made = {}
    for day in range(1, 9):
        baseline = Baseline(version=day - 1, run=made[day - 1].name) if made else None
        best = Baseline(version=2, run=made[2].name) if day == 8 else None
        made[day] = described_run(workspace, f"2026-03-0{day}", baseline=baseline, best_baseline=best)
        Versions(workspace).add(Version(day, made[day].plan.day, made[day].name, "passed", model="pinned"))
        go_live(workspace, made[day].plan.day, day, run=made[day].name)
    return made


@pytest.fixture
def runs(workspace):
    return eight_days(workspace)


@pytest.mark.usefixtures("runs")
def test_nothing_young_is_removed(tidied):
    assert tidied(6.9) == (list(range(1, 9)), list(range(1, 9)))


def test_the_live_model_its_fallback_their_baselines_and_the_newest_dataset_stay_however_old(workspace, runs, tidied):
    days = {"2026-03-05": "r", "2026-03-08": "r"}
    workspace.documents.put("2026-03-08-w", DatasetVersion(day="2026-03-08", settings="", revisions=days, sizes={}))
    workspace.documents.put("2062-01-04-w", DatasetVersion(day="2062-01-04", settings="", revisions={}, sizes={}))
    before = history(workspace)
    assert tidied(400) == ([2, 6, 7, 8], [5, 8])
    assert history(workspace) == before
    assert [day for day, run in runs.items() if run.has(Retirement) and not run.export.exists()] == [1, 3, 4, 5]
    assert not list(workspace.root.rglob(".attempt-*"))
    assert len(list((workspace.root / "runs").iterdir())) == 4


@pytest.mark.usefixtures("runs")
def test_nothing_is_removed_by_a_state_that_does_not_know_of_it(settings, tidied):
    (settings.storage / "state.db").unlink()
    assert tidied(400) == (list(range(1, 9)), list(range(1, 9)))


def test_a_rollback_moves_what_is_kept(workspace, runs, tidied):
    go_live(workspace, "2026-03-05", 5, "rollback", runs[5].name)
    assert tidied(400)[0] == [3, 4, 5]


def test_a_run_under_way_keeps_the_checkpoint_that_it_has_gone_back_to(workspace, runs, tidied):
    ancestor = Baseline(version=3, run=runs[3].name)
    unlearning = described_run(workspace, "2026-03-09", cold_start=None, ancestor=ancestor)
    workspace.documents.put(unlearning.name, unlearning.plan, written=time.time() + 399 * 86_400)
    workspace.documents.delete(Outcome, unlearning.name)
    assert tidied(400)[0] == [2, 3, 6, 7, 8, 9]


def test_a_backfill_under_way_keeps_its_old_parent_and_records(workspace, runs, tidied):
    backfill = described_run(
        workspace, "2026-03-09", baseline=Baseline(version=3, run=runs[3].name), train=runs[4].plan.train
    )
    workspace.documents.put(backfill.name, backfill.plan, written=time.time() + 399 * 86_400)
    workspace.documents.delete(Outcome, backfill.name)
    assert tidied(400) == ([2, 3, 6, 7, 8, 9], [4, 9])


def test_an_attempt_is_abandoned_only_when_nothing_in_it_has_changed_for_a_day(workspace, tidied):
    dead, slow = (
        workspace.root / "records/.attempt-a/day/shard",
        workspace.root / "runs/run/.attempt-b-checkpoint/table",
    )
    for path in (dead, slow, workspace.root / "rejected/.attempt-c-1.jsonl"):
        path.parent.mkdir(parents=True)
        path.touch()
    os.utime(slow, (0, time.time() + 86_400))
    tidied(1.1)
    assert list(workspace.root.rglob(".attempt-*")) == [slow.parent]


FULL_DISK = """
import shutil, sys
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from freshrank.operations.retention import apply_retention
from freshrank.settings import Settings
from tests.builders import make_spec, workspace_in
from tests.include.test_retention import eight_days

home = Path(sys.argv[1])
for run in eight_days(workspace_in(home)).values():
    (run.checkpoint.folder / "table.npy").write_bytes(bytes(1 << 20))
with suppress(OSError):
    (home / "filler").write_bytes(bytes(32 << 20))
print(shutil.disk_usage(home).free >> 20)
apply_retention(Settings(home=home), make_spec(), datetime.now(UTC) + timedelta(days=30))
print(shutil.disk_usage(home).free >> 20, (home / "storage/.reserve").exists())
"""


def test_housekeeping_frees_a_full_disk(tmp_path):
    mounted = 'mount -t tmpfs -o size=24m tmpfs "$0" && exec "$@"'
    command = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        mounted,
        tmp_path,
        sys.executable,
        "-c",
        FULL_DISK,
        tmp_path,
    ]
    before, after, has_reserve = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True).split()
    assert before == "0"
    assert int(after) >= 3  # Four checkpoints of a megabyte have gone.
    assert has_reserve == "True"
