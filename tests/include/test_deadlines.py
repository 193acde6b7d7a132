from datetime import UTC, datetime, timedelta

from freshrank.errors import FreshrankError
from freshrank.state.journal import Journal
from freshrank.state.schedule import Deadline, newer_day_under_way
from freshrank.state.workspace import open_workspace
from tests.builders import DAY


def test_a_day_is_under_way_until_the_run_that_works_on_it_has_been_given_up(settings):
    workspace, now = open_workspace(settings, "shop"), datetime.now(UTC)
    journal, runs = Journal(workspace), {}
    for name, minutes in (("first", 3), ("second", 2), ("third", 1)):
        scheduled = now - timedelta(minutes=minutes)
        runs[name] = Deadline(day=DAY, scheduled=scheduled, due=scheduled + timedelta(hours=1), airflow_run=name)
        runs[name].record(workspace)
    journal.fail(journal.begin(DAY, "train", None, "second"), FreshrankError("Out of memory."))
    for given_up, expected in (("third", DAY), ("second", None)):
        runs[given_up].model_copy(update={"given_up": True}).record(workspace)
        assert newer_day_under_way(workspace, "2026-01-01") == expected
