"""Runs one stage in this process: `python -m freshrank_jobs.stages.runner STAGE SPEC --day DAY [--source NAME]`.

`spark-submit` runs this same file for the stages that need Spark.
"""

import argparse
import importlib
import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import get_args

from freshrank.errors import FreshrankError, InputError, RefusedError, error_summary, exiting_on_error
from freshrank.operations.window import watching_window
from freshrank.periods import parse_period
from freshrank.settings import load_settings
from freshrank.spec.loading import load_spec
from freshrank.stages.declarations import GRAPH, RELEASE, STAGES
from freshrank.stages.graph import Artifact, Result, Stage
from freshrank.startup import RESTORING_SECONDS, exit_with_parent, hide_gpus, start_lean, unwind_when_stopped
from freshrank.state.attempts import Attempt
from freshrank.state.journal import Journal
from freshrank.state.runs import Outcome, Run
from freshrank_jobs.context import Context, Engine
from freshrank_jobs.meters import readings, resident_bytes

log = logging.getLogger("freshrank")


def stage_function(name: str) -> Callable[[Context], str]:
    """Import a stage's function. This is done late, so that a process loads only the framework that it needs."""
    function: Callable[[Context], str] = getattr(importlib.import_module(f"freshrank_jobs.stages.{name}"), name)
    return function


def run_stage(name: str, context: Context) -> str:
    """Run a stage, and record in the journal how it ended."""
    stage, journal = GRAPH[name], Journal(context.workspace)
    attempt = context.attempt or journal.begin(context.day, name, context.source or None)
    try:
        with (
            watching_window(context.settings, context.spec, context.deadline, name, context.source),
            readings(resident_bytes) as memory,
        ):
            published = stage_function(name)(context)
    except FreshrankError as error:
        journal.fail(attempt, error)
        _report(stage, context, "refusal" if isinstance(error, RefusedError) else "failure", str(error))
        raise
    except Exception as error:
        log.exception("The %s stage failed", name)
        failure = FreshrankError(f"The {name} stage failed: {error_summary(error)}")
        journal.fail(attempt, failure)
        raise failure from error
    journal.succeed(attempt, published, int(max(memory)))
    _report(stage, context, "success")
    return published


def _report(stage: Stage, context: Context, result: Result, failure: str = "") -> None:
    """Write the run's report, once the journal has the stage's time. A failure here does not fail the run."""
    if result not in stage.reports_on:
        return
    from freshrank_jobs.report import publishing

    try:
        (publishing.publish_run if stage.has_run else publishing.publish_refusal)(context, failure)
    except FreshrankError as error:
        log.warning("The report was not stored. %s", error)


def _inputs(stage: Stage, source: str, pairs: Sequence[str]) -> dict[Artifact, str]:
    named = {artifact: value for artifact, _, value in (pair.partition("=") for pair in pairs)}
    if unknown := named.keys() - {artifact.name for artifact in stage.inputs}:
        takes = ", ".join(artifact.name for artifact in stage.inputs)
        raise InputError(f"The stage {stage.name} has no input {min(unknown)!r}. It takes {takes}.")
    return {artifact: named.get(artifact.name, source) for artifact in stage.inputs}


def main() -> None:
    start_lean()
    parser = argparse.ArgumentParser(description="Run one stage, and print the name of what it published.")
    parser.add_argument("stage", choices=STAGES)
    parser.add_argument("spec", type=Path)
    parser.add_argument("--day", required=True)
    parser.add_argument("--source", default="", help="what the stage before printed")
    parser.add_argument("--input", action="append", default=[], metavar="ARTIFACT=NAME", help="an input that differs")
    parser.add_argument("--full-retrain", action="store_true", help="plan a start from nothing")
    parser.add_argument("--attempt", type=Path, help="the id of an attempt that the caller has begun")
    parser.add_argument("--due", type=datetime.fromisoformat, help="when the run must be over, with its UTC offset")
    parser.add_argument("--wait-until", type=datetime.fromisoformat, help="for the logs, likewise")
    parser.add_argument("--engine", choices=get_args(Engine), help="what starts the hosts of a training")
    arguments = parser.parse_args()
    stage = GRAPH[arguments.stage]
    if "servers" in stage.needs:
        unwind_when_stopped()
    if arguments.attempt:
        exit_with_parent(RESTORING_SECONDS if "servers" in stage.needs else 0)
    logging.basicConfig(format="%(message)s")
    log.setLevel(logging.INFO)
    with exiting_on_error():
        day, spec = parse_period(arguments.day), load_spec(arguments.spec)
        options = {"due": arguments.due, "wait_until": arguments.wait_until, "engine": arguments.engine}
        context = Context(load_settings(), spec, day, full_retrain=arguments.full_retrain, **options)
        if "gpu" not in stage.needs:
            hide_gpus()
        if arguments.attempt:
            attempt = context.workspace.documents.require(Attempt, f"{day}/{arguments.attempt.stem}")
            context = replace(context, attempt=attempt)
        if context.engine == "indexed-job" and (host := int(os.environ["JOB_COMPLETION_INDEX"])):
            from freshrank_jobs.training.engines import follow_first_pod

            follow_first_pod(context, host)
            return
        context = context.given(stage, _inputs(stage, arguments.source, arguments.input))
        print(published := run_stage(stage.name, context))
        # A script must not take a held version for a live one. To Airflow, which gives an attempt, a hold is success.
        outcome = Run(context.workspace, published).get(Outcome) if stage.output == RELEASE else None
        if outcome and outcome.outcome == "held" and not arguments.attempt:
            raise RefusedError(outcome.reason)


if __name__ == "__main__":
    main()
