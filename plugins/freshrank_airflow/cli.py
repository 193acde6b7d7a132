"""The command line of the light install, which sends each command to a pod. Airflow need not be running for that.

The full install's `freshrank check` calls it too, for Airflow's side.
"""

import argparse
import asyncio
import getpass
import os
import sys
import uuid
from datetime import timedelta
from functools import partial
from pathlib import Path

from freshrank import __version__
from freshrank.commands import CLI, SPEC, Command, Ending
from freshrank.errors import FreshrankError, InputError
from freshrank.operations.service_checks import report
from freshrank.pipelines import Pipeline
from freshrank.settings import load_settings
from freshrank.spec.loading import load_spec
from freshrank_airflow.check import checks_of_airflow
from freshrank_airflow.executor import require_kubernetes

DECISIONS = ("rollback", "promote", "approve", "reject", "exclude", "readmit")
COMMANDS = ("check", "status", "explain", *DECISIONS)
say = partial(print, flush=True)


def check(pipeline: Pipeline, options: list[str]) -> None:
    failed = report(checks_of_airflow(pipeline), say)
    if pipeline.settings.pods and set(failed) <= {"pool"}:
        # Stages only link to Airflow, so it does not matter whether pods can reach it.
        in_a_pod(pipeline, Command(CLI, ["check", SPEC, *options], "deploy", unset=("FRESHRANK_AIRFLOW_URL",)))
    if failed:
        raise FreshrankError(f"On Airflow's side, these do not work: {', '.join(failed)}.")


def in_a_pod(pipeline: Pipeline, command: Command) -> None:
    if not pipeline.settings.pods:
        raise InputError("This command runs in a pod. Set FRESHRANK_PODS as it is set for Airflow.")
    require_kubernetes()
    from freshrank_airflow.pods import start_job

    trigger = start_job(pipeline, command, f"command {uuid.uuid4()}", timedelta(minutes=30))

    async def follow() -> Ending:
        try:
            return await trigger.follow(say)
        except asyncio.CancelledError:
            await trigger.on_kill()
            raise
        finally:
            await trigger.cleanup()

    try:
        asyncio.run(follow()).require_success()
    except ChildProcessError as error:
        raise FreshrankError(f"In the pod: {error}") from None


def main() -> int:
    parser = argparse.ArgumentParser("freshrank", description="Run a command in a pod. The full install has more.")
    parser.add_argument("--version", action="version", version=f"freshrank {__version__}")
    parser.add_argument("command", choices=COMMANDS)
    parser.add_argument("spec", type=Path, metavar="SPEC")
    parser.add_argument("options", nargs=argparse.REMAINDER, help="as for the full install")
    given = parser.parse_args()
    os.environ["_AIRFLOW_PROCESS_CONTEXT"] = "server"  # Otherwise Airflow passes over the connections in its database.
    try:
        pipeline = Pipeline(given.spec, load_spec(given.spec), load_settings())
        if given.command == "check":
            check(pipeline, given.options)
        else:
            by = [f"--by={getpass.getuser()}"] * (given.command in DECISIONS)  # One among the options overrules it.
            in_a_pod(pipeline, Command(CLI, [given.command, SPEC, *by, *given.options], "deploy"))
    except FreshrankError as error:
        print(error, file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
