import os
from datetime import UTC, datetime, timedelta

import pytest

from freshrank.history import history
from freshrank.plan import Rival
from freshrank.retention import tidy
from freshrank.window import Window
from freshrank.workspace import Workspace
from tests.builders import described_run, go_live

WEEK, WINDOW = timedelta(days=7), timedelta(hours=5)


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path)


def age(workspace, days):
    for path in workspace.root.rglob("*"):
        os.utime(path, (0, (datetime.now(UTC) - timedelta(days=days)).timestamp()))


def tidied(workspace):
    tidy(workspace, WEEK, WINDOW, datetime.now(UTC))
    days = (int(path.parent.name[8:10]) for path in workspace.runs.glob("*/checkpoint"))
    return sorted(days), sorted(int(path.parent.name[8:]) for path in workspace.records.glob("*/r"))


@pytest.fixture
def runs(workspace):
    """Eight days, each live in its turn, with the second as the anchor of the last."""
    made = {}
    for day in range(1, 9):
        rival = Rival(version=day - 1, run=made[day - 1].name) if made else None
        anchor = Rival(version=2, run=made[2].name) if day == 8 else None
        made[day] = described_run(workspace, f"2026-03-0{day}", rival=rival, anchor=anchor)
        go_live(workspace, made[day].plan.day, day, run=made[day].name)
    return made


@pytest.mark.usefixtures("runs")
def test_nothing_young_is_removed(workspace):
    age(workspace, 6.9)
    assert tidied(workspace) == (list(range(1, 9)), list(range(1, 9)))


def test_the_live_model_its_fallback_their_opponents_and_the_newest_window_stay_however_old(workspace, runs):
    days = {"2026-03-05": "r", "2026-03-08": "r"}
    Window(day="2026-03-08", settings="", revisions=days, sizes={}).write(workspace.window("2026-03-08-w"))
    before = history(workspace)
    age(workspace, 400)
    assert tidied(workspace) == ([2, 6, 7, 8], [5, 8])
    assert history(workspace) == before
    assert [day for day, run in runs.items() if run.retirement_file.exists() and not run.export.exists()] == [
        1,
        3,
        4,
        5,
    ]
    assert not list(workspace.root.rglob(".attempt-*"))


def test_a_rollback_moves_what_is_kept(workspace, runs):
    go_live(workspace, "2026-03-05", 5, "rollback", runs[5].name)
    age(workspace, 400)
    assert tidied(workspace)[0] == [3, 4, 5]


def test_a_backfill_under_way_keeps_its_old_parent_and_records(workspace, runs):
    age(workspace, 400)
    backfill = described_run(
        workspace, "2026-03-09", rival=Rival(version=3, run=runs[3].name), train=runs[4].plan.train
    )
    backfill.outcome_file.unlink()
    assert tidied(workspace) == ([2, 3, 6, 7, 8, 9], [4, 9])


def test_an_attempt_is_abandoned_only_when_nothing_in_it_has_changed_for_a_day(workspace):
    dead, slow = workspace.records / ".attempt-a/day/shard", workspace.runs / "run/.attempt-b-checkpoint/table"
    for path in (dead, slow, workspace.releases / ".attempt-c-1.json"):
        path.parent.mkdir(parents=True)
        path.touch()
    age(workspace, 1.1)
    slow.touch()
    tidied(workspace)
    assert list(workspace.root.rglob(".attempt-*")) == [slow.parent]
