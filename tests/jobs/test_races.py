from concurrent.futures import ThreadPoolExecutor

import pytest

from freshrank.errors import LeaseLostError
from freshrank.state import tables
from freshrank_jobs.release import fleet as verification
from freshrank_jobs.release.overrides import roll_back
from freshrank_jobs.stages.runner import run_stage
from tests.jobs.races import Races

pytestmark = pytest.mark.faults


class TestSqlite(Races):
    def test_a_stalled_release_cannot_change_the_servers_after_a_rollback_has_taken_over(self, pipeline, monkeypatch):
        pipeline.run(0)
        pipeline.run(1)
        third, check_latency = pipeline.prepare(2), verification.check_latency

        def stall(*arguments):
            check_latency(*arguments)
            pipeline.workspace.database.update(tables.leases, expires=0)
            with ThreadPoolExecutor(1) as other:
                other.submit(roll_back, pipeline.settings, pipeline.spec, 1, "ann", "why not").result()

        monkeypatch.setattr(verification, "check_latency", stall)
        with pytest.raises(LeaseLostError):
            run_stage("deploy", third)
        assert (pipeline.live(), pipeline.on_disk()) == (1, ["1"])
