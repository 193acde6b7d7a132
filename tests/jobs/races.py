"""Processes that change what is live at the same moment. A test module gives these tests a `pipeline` fixture."""

import os
import subprocess
import sys

from freshrank.state.releases import RELEASE_LEASE, ReleaseLog
from tests.jobs.test_recovery import fresh_rows, run_days


def at_once(pipeline, tmp_path, *commands):
    """Runs each as a process, lets them all wait for the release lease, and returns their exit codes."""
    settings, spec = pipeline.settings, tmp_path / "spec.yaml"
    spec.write_text(pipeline.spec.model_dump_json(exclude_defaults=True))
    environment = os.environ | {
        "FRESHRANK_HOME": str(settings.home),
        "FRESHRANK_SERVING_URL": settings.serving_url,
        "FRESHRANK_DATABASE_URL": settings.database_url.get_secret_value() if settings.database_url else "",
    }
    with pipeline.workspace.lease(RELEASE_LEASE):
        started = [
            subprocess.Popen(
                [sys.executable, "-c", WAITER, module, verb, spec, *rest], env=environment, stdout=subprocess.PIPE
            )
            for module, verb, *rest in commands
        ]
        for process in started:
            assert process.stdout.readline() == b"waiting\n"
    return [(process.communicate(timeout=200), process.returncode)[1] for process in started]


WAITER = """
import runpy, sys
from freshrank.state import workspace

def announced(database, name, wait=True, lease=workspace.lease):
    print("waiting", flush=True)
    return lease(database, name, wait)

workspace.lease = announced
runpy.run_module(sys.argv.pop(1), run_name="__main__")
"""
ROLLBACK = ("freshrank_jobs.cli", "rollback")


def deploying(context):
    return "freshrank_jobs.stages.runner", "deploy", f"--day={context.day}", f"--source={context.source}"


class Races:
    def test_of_two_days_released_at_once_one_goes_live_once(self, pipeline, tmp_path):
        run_days(pipeline, 0)
        second, third = (pipeline.prepare(offset, fresh_rows(offset)) for offset in (1, 2))
        with pipeline.traffic() as reached:
            codes = at_once(pipeline, tmp_path, deploying(second), deploying(second), deploying(third))
        live = pipeline.live()
        # Whichever comes second finds that it is older than what is live, or that its baseline has changed.
        assert (pipeline.outcomes(), codes) == {
            2: (["promoted", "promoted", "passed"], [0, 0, 1]),
            3: (["promoted", "archived", "promoted"], [0, 0, 0]),
        }[live]
        assert [release.version for release in ReleaseLog(pipeline.workspace).newest(9).values()] == [1, live]
        assert reached <= {1, live}

    def test_two_rollbacks_and_a_release_at_once_go_back_one_version_at_most(self, pipeline, tmp_path):
        run_days(pipeline, 0, 1, 2)
        fourth = pipeline.prepare(3, fresh_rows(3))
        with pipeline.traffic() as reached:
            codes = at_once(pipeline, tmp_path, ROLLBACK, ROLLBACK, deploying(fourth))
        # The release gives way or is outdated, and the second rollback finds that what is live has changed.
        assert (sorted(codes[:2]), codes[2]) == ([0, 2], 1)
        assert (pipeline.live(), pipeline.outcomes()) == (2, ["promoted", "promoted", "rolled_back", "passed"])
        assert reached <= {2, 3}
