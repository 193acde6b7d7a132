"""Runs one stage in this process: `python -m freshrank_jobs.stages.runner STAGE SPEC --day DAY [--source NAME]`.

`spark-submit` runs this same file for extraction.
"""

import argparse
import importlib
import logging
import sys
from datetime import datetime
from pathlib import Path

from freshrank import journal
from freshrank.errors import FreshrankError, RefusedError, gist
from freshrank.journal import Attempt
from freshrank.periods import parse_period
from freshrank.settings import load_settings
from freshrank.spec_file import load_spec
from freshrank.startup import exit_with_parent, start_lean
from freshrank_jobs.stages.context import Context
from freshrank_jobs.stages.meters import readings, resident_bytes

STAGES = journal.STAGES[1:]
log = logging.getLogger("freshrank")


def run_stage(stage: str, context: Context) -> str:
    """Run a stage and write how it ended to the journal."""
    workspace = context.workspace
    attempt = context.attempt or Attempt.begin(workspace, context.day, stage, context.source or None)
    try:
        with readings(resident_bytes) as memory:
            # Imported late, so that a stage loads only the framework that it needs.
            published: str = getattr(importlib.import_module(f"freshrank_jobs.stages.{stage}"), stage)(context)
    except FreshrankError as error:
        attempt.fail(workspace, error)
        if stage == "deploy" or (stage == "check" and isinstance(error, RefusedError)):
            _report(stage, context, str(error))
        raise
    except Exception as error:
        log.exception("The %s stage failed", stage)
        failure = FreshrankError(f"The {stage} stage failed: {gist(error)}")
        attempt.fail(workspace, failure)
        raise failure from error
    attempt.succeed(workspace, published, int(max(memory)))
    if stage in ("register", "deploy"):
        _report(stage, context)
    return published


def _report(stage: str, context: Context, failure: str = "") -> None:
    """After the journal has the stage's time. A report that cannot be stored does not change how the run ended."""
    from freshrank_jobs.report import publishing

    try:
        (publishing.publish_refusal if stage == "check" else publishing.publish_run)(context, failure)
    except FreshrankError as error:
        log.warning("The report was not stored. %s", error)


def main() -> int:
    start_lean()
    parser = argparse.ArgumentParser(description="Run one stage, and print the name of what it published.")
    parser.add_argument("stage", choices=STAGES)
    parser.add_argument("spec", type=Path)
    parser.add_argument("--day", required=True)
    parser.add_argument("--source", default="", help="what the stage before printed")
    parser.add_argument("--full-retrain", action="store_true", help="plan a start from nothing")
    parser.add_argument("--attempt", type=Path, help="a journal entry that the caller has begun")
    parser.add_argument("--due", type=datetime.fromisoformat, help="when the run must be over, with its UTC offset")
    arguments = parser.parse_args()
    if arguments.attempt:
        exit_with_parent()
    logging.basicConfig(format="%(message)s")
    log.setLevel(logging.INFO)
    try:
        day, spec = parse_period(arguments.day), load_spec(arguments.spec)
        attempt = Attempt.read(arguments.attempt) if arguments.attempt else None
        context = Context(load_settings(), spec, day, arguments.source, arguments.full_retrain, arguments.due, attempt)
        print(run_stage(arguments.stage, context))
    except FreshrankError as error:
        print(error, file=sys.stderr)
        return error.exit_code
    return 0


if __name__ == "__main__":
    sys.exit(main())
