import socket
import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest
import sqlalchemy as sa
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import old_age
from freshrank.errors import FreshrankError, NewerFormatError, PermanentError
from freshrank.lifecycle.plan import DatasetVersion
from freshrank.lifecycle.quarantine import Decision
from freshrank.logs.input_files import extraction_settings
from freshrank.periods import shifted
from freshrank.settings import Settings
from freshrank.state.journal import history
from freshrank.state.quarantine import Quarantine
from freshrank.state.releases import ReleaseLog
from freshrank.state.runs import Registration
from freshrank.state.workspace import open_workspace
from freshrank_jobs.cli.status import read_status
from freshrank_jobs.release.folder import Entry, ServingFolder
from freshrank_jobs.stages.runner import run_stage
from tests.builders import DAY, described_run, go_live, make_spec, workspace_in
from tests.include.state_contract import StateContract


class TestSqlite(StateContract):
    pass


def test_a_database_from_a_later_release_is_refused_by_name(settings):
    open_workspace(settings, "shop")
    with closing(sqlite3.connect(settings.storage / "state.db")) as database, database:
        database.execute("UPDATE freshrank_revision SET version_num = '9999'")
    with pytest.raises(NewerFormatError, match=r"at revision 9999.*Upgrade freshrank"):
        open_workspace(settings, "shop")


@pytest.mark.parametrize("scheme", ["postgresql", "mysql"])
def test_a_database_that_is_down_is_named_without_its_password(tmp_path, scheme):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"{scheme}://ann:hunter2@127.0.0.1:{closed.getsockname()[1]}/db"
        with pytest.raises(FreshrankError, match=r"127\.0\.0\.1.*Check FRESHRANK_DATABASE_URL") as raised:
            open_workspace(Settings(home=tmp_path, database_url=url), "shop")
    assert raised.value.retryable
    assert "hunter2" not in str(raised.value)


def test_the_history_in_sqlite_moves_to_a_database_that_is_set_later(settings, tmp_path):
    before = open_workspace(settings, "shop")
    release = go_live(before, DAY, run=described_run(before, DAY).name)
    moved = Settings(home=settings.home, database_url=f"sqlite:///{tmp_path}/other.db")
    after = open_workspace(moved, "shop")
    assert (history(after), ReleaseLog(after).live) == (history(before), release)
    go_live(after, shifted(DAY, 1), 2)
    assert ReleaseLog(open_workspace(moved, "shop")).live.version == 2


def test_two_histories_of_one_pipeline_are_not_merged(settings, tmp_path):
    url = f"sqlite:///{tmp_path}/other.db"
    go_live(open_workspace(settings, "shop"), DAY)
    go_live(open_workspace(Settings(home=tmp_path / "empty", database_url=url), "shop"), DAY)
    with pytest.raises(PermanentError, match=r"Both .* hold a history of shop"):
        open_workspace(Settings(home=settings.home, database_url=url), "shop")


def test_each_kind_of_document_has_its_own_format(tmp_path):
    class Later(Registration):
        format: int = 2
        address: str

        @classmethod
        def upgrade(cls, content):
            return content | {"address": content["page"]}

    documents = workspace_in(tmp_path).documents
    documents.put("old", Registration(version=1, page="/runs/a"))
    documents.put("new", documents.require(Later, "old"))
    assert documents.require(Later, "new").address == "/runs/a"
    with pytest.raises(NewerFormatError, match=r"registration new of shop .* is in format 2"):
        documents.get(Registration, "new")


def test_no_documents_format_is_part_of_the_name_of_records():
    """This is the digest that release 0.1 gives. Any other would extract every day again."""
    assert extraction_settings(make_spec()) == "41a5c54c9f4e2a0d"


@given(st.sets(st.integers(0, 20_000), max_size=300), st.booleans())
def test_a_mapping_by_period_is_read_back_whole_or_for_one_period(tmp_path_factory, offsets, hourly):
    documents = workspace_in(tmp_path_factory.getbasetemp() / "trees").documents
    days = [shifted(f"{DAY}T00" if hourly else DAY, offset) for offset in sorted({*offsets, *range(40)})]
    revisions = {day: f"r{at}" for at, day in enumerate(days)}
    dataset = DatasetVersion(day=DAY, settings="", revisions=revisions, sizes={}, beyond_history=days)
    documents.put("any", dataset)
    assert documents.get(DatasetVersion, "any") == dataset
    assert documents.get(DatasetVersion, "any", only=days[-1]).revisions[days[-1]] == revisions[days[-1]]


def test_an_old_pipeline_stores_as_much_a_run_and_asks_as_few_queries_as_a_young_one(tmp_path):
    def measured(runs):
        context, bytes_a_run = old_age.aged_pipeline(Settings(home=tmp_path / str(runs)), runs)
        queries, database = [], context.workspace.database
        sa.event.listen(database.engine, "before_cursor_execute", lambda *_: queries.append(1))
        run_stage("plan", replace(context, is_backtest=True))
        read_status(context.settings, context.spec, days=30)
        return bytes_a_run, len(queries)

    (young_bytes, young_queries), (old_bytes, old_queries) = measured(100), measured(400)
    assert old_bytes < 1.15 * young_bytes
    assert old_queries < 1.15 * young_queries


def test_a_process_without_the_url_does_not_go_on_with_the_state_that_was_left_behind(settings, tmp_path):
    go_live(open_workspace(settings, "shop"), DAY)
    open_workspace(Settings(home=settings.home, database_url=f"sqlite:///{tmp_path}/other.db"), "shop")
    with pytest.raises(PermanentError, match=r"moved to .*other\.db\. Set FRESHRANK_DATABASE_URL"):
        open_workspace(settings, "shop")


def test_a_stray_sqlite_file_neither_hides_the_history_nor_conflicts_with_it(settings, tmp_path):
    url, stray = f"sqlite:///{tmp_path}/other.db", Settings(home=tmp_path / "stray")
    release = go_live(open_workspace(settings, "shop"), DAY)
    Quarantine(open_workspace(stray, "shop")).record(decision := Decision(day=DAY, action="exclude", reason="bots"))
    assert Quarantine(open_workspace(Settings(home=stray.home, database_url=url), "shop")).decisions() == [decision]
    for home in (settings.home, stray.home):
        assert ReleaseLog(open_workspace(Settings(home=home, database_url=url), "shop")).live == release


@pytest.mark.parametrize("labelled", [1, 3], ids=["an older version", "a rolled-back version"])
def test_a_serving_folder_that_is_no_longer_in_use_changes_nothing(settings, caplog, labelled):
    workspace, folder = open_workspace(settings, "shop"), ServingFolder(settings)
    runs = {number: described_run(workspace, shifted(DAY, number)) for number in (1, 2, 3)}
    for number, action in ((1, "release"), (2, "release"), (3, "release"), (2, "rollback")):
        go_live(workspace, shifted(DAY, number), number, action, runs[number].name)
    before = read_status(settings, make_spec())
    folder.stage("shop", labelled, runs[labelled].name, lambda _: None)
    folder.configure("shop", Entry(versions={labelled}, stable=labelled))
    assert read_status(settings, make_spec()) == before
    assert "Check FRESHRANK_SERVING_FOLDER" in caplog.text
