import pytest

from freshrank.errors import DamagedError, PermanentError
from freshrank.lifecycle.plan import Baseline
from freshrank.lifecycle.versions import Version, release_decision
from freshrank.periods import shifted
from freshrank.state import tables
from freshrank.state.releases import ReleaseLog
from freshrank.state.runs import Versions
from tests.builders import DAY, go_live, workspace_in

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
    ],
)
def test_what_each_version_has_become_and_where_a_rollback_may_go(tmp_path, changes, outcomes, fallbacks):
    workspace = workspace_in(tmp_path)
    for action, _, version in (change.partition(" ") for change in changes.split(", ")):
        go_live(workspace, shifted(DAY, DAYS[int(version)]), int(version), action)
    assert [each.outcome for each in Versions(workspace).once_live(since=DAY)] == outcomes.split()
    assert [each.number for each in ReleaseLog(workspace).fallbacks(9)] == fallbacks
    assert ReleaseLog(workspace).live.version == int(version)


def test_a_damaged_entry_is_never_passed_over_and_the_advice_is_not_to_delete_it(tmp_path):
    workspace = workspace_in(tmp_path)
    for version, action in ((1, "release"), (2, "release"), (1, "rollback")):
        go_live(workspace, shifted(DAY, version), version, action)
    workspace.database.update(tables.releases, tables.releases.c.number == 3, body="")
    with pytest.raises(DamagedError, match=r"^Release 3 of shop .* is damaged\. Restore it from a backup\.$"):
        assert ReleaseLog(workspace).live
    # Even without the entry, running version 2's day again would not serve it.
    workspace.database.delete(tables.releases, tables.releases.c.number == 3)
    versions = Versions(workspace)
    assert (
        release_decision(versions.get(2), Baseline(version=1, run="run1"), versions.around(shifted(DAY, 2))) == "leave"
    )


def test_a_number_that_the_registry_gives_out_twice_is_refused(tmp_path):
    versions = Versions(workspace_in(tmp_path))
    versions.add(Version(1, DAY, "first", "passed"))
    with pytest.raises(PermanentError, match="the number 1, which first has had"):
        versions.add(Version(1, DAY, "second", "passed"))
