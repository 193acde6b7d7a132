"""What the state must do on any database. A test module gives these tests a `settings` fixture that names one."""

import os
import signal
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from freshrank.state import database, tables
from freshrank.state.journal import history
from freshrank.state.releases import ReleaseLog
from freshrank.state.runs import Registration
from freshrank.state.workspace import open_workspace
from tests.builders import DAY, described_run, go_live
from tests.waiting import until

HOLDER = """
import os, signal, sys
from freshrank.errors import LeaseLostError
from freshrank.settings import Settings
from freshrank.state import database
from freshrank.state.workspace import open_workspace
from freshrank.state.runs import Registration

database.LEASE_SECONDS = float(sys.argv[2])
workspace = open_workspace(Settings(), sys.argv[1])
with workspace.lease("work"):
    workspace.documents.put("entry", Registration(version=1, page="before"))
    print("holding", flush=True)
    os.kill(os.getpid(), signal.SIGSTOP)
    try:
        workspace.documents.put("entry", Registration(version=1, page="after"))
    except LeaseLostError:
        print("refused")
"""


class StateContract:
    @pytest.fixture
    def workspace(self, settings):
        return open_workspace(settings, f"p{uuid.uuid4().hex}")

    @pytest.fixture
    def holder(self, settings, workspace):
        """Starts a process that takes a lease of so many seconds, and then stalls."""
        url = settings.database_url.get_secret_value() if settings.database_url else ""
        environment = os.environ | {"FRESHRANK_HOME": str(settings.home), "FRESHRANK_DATABASE_URL": url}
        with ExitStack() as stack:

            def start(seconds):
                command = [sys.executable, "-c", HOLDER, workspace.name, str(seconds)]
                process = stack.enter_context(
                    subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)
                )
                stack.callback(process.kill)
                assert process.stdout.readline() == "holding\n"
                return process

            yield start

    def test_the_migrations_make_the_tables_that_the_code_expects(self, workspace):
        with workspace.database.engine.connect() as connection:
            context = MigrationContext.configure(connection, opts={"version_table": tables.REVISION_TABLE})
            assert compare_metadata(context, tables.metadata) == []
            assert context.get_current_revision() == tables.REVISION

    def test_a_transaction_that_fails_writes_nothing(self, workspace):
        def write_two():
            with workspace.transaction():
                go_live(workspace, DAY)
                workspace.documents.put("entry", Registration(version=1, page=""))
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            write_two()
        assert ReleaseLog(workspace).live is None
        assert workspace.documents.names(Registration) == []

    def test_transactions_take_turns_even_for_a_pipelines_first_write(self, workspace):
        def add_one(_):
            with workspace.transaction():
                count = workspace.documents.get(Registration, "count")
                workspace.documents.put("count", Registration(version=count.version + 1 if count else 1, page=""))

        with ThreadPoolExecutor(6) as threads:
            list(threads.map(add_one, range(60)))
        assert workspace.documents.require(Registration, "count").version == 60

    def test_any_text_is_kept_and_names_keep_their_case_and_order(self, settings, workspace):
        text = "'; DROP TABLE freshrank_documents; -- 100% :name 🙂 \0 " + "x" * 100_000
        for name in ("2026-03-10T05/a", "2026-03-10/b", "2026-03-10/B"):
            workspace.documents.put(name, Registration(version=1, page=text))
        assert list(workspace.documents.all(Registration, "2026-03-10/")) == ["2026-03-10/B", "2026-03-10/b"]
        assert workspace.documents.require(Registration, "2026-03-10/b").page == text
        assert open_workspace(settings, workspace.name.upper()).documents.names(Registration) == []

    def test_a_run_is_summarised(self, workspace):
        run = described_run(workspace, DAY, seconds={"train": 5})
        (summary,) = history(workspace)
        assert (summary.run, summary.outcome, summary.seconds["train"]) == (run.name, "promoted", 5)

    def test_a_holder_that_died_blocks_nobody(self, workspace, holder):
        process = holder(3600)
        with pytest.raises(database.LeaseBusyError), workspace.lease("work", wait=False):
            pass
        process.kill()
        process.wait()
        with workspace.lease("work", wait=False):
            assert workspace.is_leased("work")
        assert not workspace.is_leased("work")

    def test_a_holder_that_stalled_loses_its_lease_and_cannot_write_afterwards(self, workspace, holder):
        process = holder(3)
        with workspace.lease("work"):
            workspace.documents.put("entry", Registration(version=2, page="successor"))
        process.send_signal(signal.SIGCONT)
        assert process.stdout.read() == "refused\n"
        assert workspace.documents.require(Registration, "entry").page == "successor"

    def test_a_lease_is_renewed_for_as_long_as_its_holder_works(self, workspace, monkeypatch):
        monkeypatch.setattr(database, "LEASE_SECONDS", 0.6)

        def expiry():
            return workspace.database.rows(workspace.database.select(tables.leases, "expires"))[0].expires

        with workspace.lease("work"):
            first = expiry()
            assert until(lambda: expiry() > first + 0.6, 30, pause=0.05)
