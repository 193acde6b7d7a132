import pytest

from freshrank.ledger import Change, Ledger
from freshrank.periods import shifted
from freshrank.workspace import Workspace
from tests.builders import DAY

# Versions 3 and 4 are of one day.
DAYS = {1: 1, 2: 2, 3: 3, 4: 3}


@pytest.mark.parametrize(
    ("changes", "outcomes", "fallbacks"),
    [
        ("release 1", "promoted", []),
        ("release 1, release 2, release 3", "promoted promoted promoted", [2, 1]),
        ("release 1, release 2, release 3, rollback 2", "promoted promoted rolled_back", [1]),
        ("release 1, release 2, release 3, rollback 1", "promoted rolled_back rolled_back", []),
        ("release 1, release 2, release 3, promote 1", "promoted rolled_back rolled_back", []),
        ("release 1, release 2, rollback 1, release 3", "promoted rolled_back promoted", [1]),
        ("release 1, release 2, rollback 1, promote 2", "promoted promoted", [1]),
        ("release 2, release 3, release 4", "promoted archived promoted", [3, 2]),
        ("release 2, release 3, release 4, rollback 3", "promoted promoted rolled_back", [2]),
        ("release 1, release 3, release 4, rollback 1", "promoted rolled_back rolled_back", []),
        ("release 1, release 2, undo, release 3", "promoted promoted", [1]),
    ],
)
def test_what_each_version_has_become_and_where_a_rollback_may_go(tmp_path, changes, outcomes, fallbacks):
    ledger = Ledger.read(Workspace(tmp_path))
    for action, _, version in (change.partition(" ") for change in changes.split(", ")):
        if action == "undo":
            ledger = ledger.undo_last()
        else:
            day = shifted(DAY, DAYS[int(version)])
            ledger = ledger.add(Change(action=action, version=version, day=day, run=version, by="", reason=""))
    stored = Ledger.read(Workspace(tmp_path))
    assert [outcome for _, (outcome, _) in sorted(stored.outcomes().items())] == outcomes.split()
    assert ([change.version for change in stored.fallbacks()], stored.live.version) == (fallbacks, int(version))


def test_a_lost_entry_does_not_make_the_next_overwrite_another(tmp_path):
    workspace = Workspace(tmp_path)
    for version in (1, 2, 3):
        Ledger.read(workspace).add(Change(action="release", version=version, day=DAY, run="", by="", reason=""))
        if version == 2:
            min(workspace.releases.iterdir()).unlink()
    assert [change.version for change in Ledger.read(workspace).changes] == [2, 3]
