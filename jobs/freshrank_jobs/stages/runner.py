"""Runs a stage in this process: `python -m freshrank_jobs.stages.runner STAGE SPEC --day DAY [--source NAME]`.

Subprocesses, pods and `spark-submit` all run this file. Without arguments, it stays warm and takes one command after
another from its standard input.
"""

import argparse
import importlib
import json
import logging
import os
import pkgutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import get_args

from freshrank.clients.registry import configure_mlflow
from freshrank.commands import ENDED
from freshrank.errors import FreshrankError, InputError, RefusedError, error_summary, exiting_on_error
from freshrank.operations.window import watching_window
from freshrank.periods import parse_period
from freshrank.settings import load_settings
from freshrank.spec.loading import load_spec
from freshrank.stages import JOBS, RELEASE, RETRAINING, Artifact, Result, Stage
from freshrank.startup import PARENT, RESTORING_SECONDS, exit_with_parent, hide_gpus, start_lean, unwind_when_stopped
from freshrank.state.journal import Attempt, Journal
from freshrank.state.runs import Outcome, Run
from freshrank_jobs.context import Context, Engine
from freshrank_jobs.meters import readings, resident_bytes

log = logging.getLogger("freshrank")
# Keras imports these if it can, for features that no stage uses, and they are a third of its start.
UNUSED_BY_KERAS = ("matplotlib", "scipy", "sklearn")


def stage_function(stage: Stage) -> Callable[[Context], str]:
    """Import a stage's function. This is done late, so that a process loads only the framework that it needs."""
    function: Callable[[Context], str] = pkgutil.resolve_name(f"freshrank_jobs.{stage.function}")
    return function


def run_stage(name: str, context: Context) -> str:
    """Run a stage of retraining, and record in the journal how it ended."""
    stage, journal = RETRAINING[name], Journal(context.workspace)
    attempt = context.attempt or journal.begin(context.day, name, context.source or None)
    try:
        with (
            watching_window(context.settings, context.spec, context.deadline, name, context.source),
            readings(resident_bytes) as memory,
        ):
            published = stage_function(stage)(context)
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
    from freshrank_jobs import report as publishing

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


def _parse(command: Sequence[str]) -> tuple[Stage, argparse.Namespace]:
    parser = argparse.ArgumentParser(description="Run one stage, and print the name of what it published.")
    parser.add_argument("stage")
    parser.add_argument("spec", type=Path)
    parser.add_argument("--job", choices=JOBS, default=RETRAINING.job)
    parser.add_argument("--day", default="", help="of logs, for retraining")
    parser.add_argument("--source", default="", help="what the stage before printed")
    parser.add_argument("--input", action="append", default=[], metavar="ARTIFACT=NAME", help="an input that differs")
    parser.add_argument("--full-retrain", action="store_true", help="plan a start from nothing")
    parser.add_argument("--number", type=int, default=0, help="which of an experiment's replays")
    parser.add_argument("--attempt", help="the id of an attempt that the caller has begun")
    parser.add_argument("--due", type=datetime.fromisoformat, help="when the run must be over, with its UTC offset")
    parser.add_argument("--wait-until", type=datetime.fromisoformat, help="for the logs, likewise")
    parser.add_argument("--engine", choices=get_args(Engine), help="what starts the hosts of a training")
    arguments = parser.parse_args(command)
    stages = {stage.name: stage for stage in JOBS[arguments.job] if stage.function}
    if arguments.stage not in stages:
        parser.error(f"the stage must be one of {', '.join(stages)}")
    return stages[arguments.stage], arguments


def _run(stage: Stage, arguments: argparse.Namespace, has_spark: bool) -> None:
    options = {name: getattr(arguments, name) for name in ("full_retrain", "number", "due", "wait_until", "engine")}
    context = Context(load_settings(), load_spec(arguments.spec), has_spark=has_spark, **options)
    if network := context.spec.model.network:  # A warm process would keep the module from before an edit.
        sys.modules.pop(network.partition(":")[0], None)
    context = context.given(stage, _inputs(stage, arguments.source, arguments.input))
    if arguments.job != RETRAINING.job:  # Only retraining has a history of attempts.
        print(stage_function(stage)(context))
        return
    context = replace(context, day=parse_period(arguments.day))
    if arguments.attempt:
        attempt = context.workspace.documents.require(Attempt, f"{context.day}/{arguments.attempt}")
        context = replace(context, attempt=attempt)
    if context.engine == "indexed-job" and (host := int(os.environ["JOB_COMPLETION_INDEX"])):
        from freshrank_jobs.training.hosts import follow_first_pod

        follow_first_pod(context, host)
        return
    print(published := run_stage(stage.name, context))
    # A script must not take a held version for a live one. To Airflow, which gives an attempt, a hold is success.
    outcome = Run(context.workspace, published).get(Outcome) if stage.output == RELEASE else None
    if outcome and outcome.outcome == "held" and not arguments.attempt:
        raise RefusedError(outcome.reason)


def _run_one(command: Sequence[str]) -> None:
    stage, arguments = _parse(command)
    if "servers" in stage.needs:
        unwind_when_stopped()
    is_submitted, is_subprocess = "PYSPARK_GATEWAY_PORT" in os.environ, PARENT in os.environ
    if arguments.attempt or is_submitted or is_subprocess:
        exit_with_parent(RESTORING_SECONDS if "servers" in stage.needs else 0)
    if "gpu" not in stage.needs:
        hide_gpus()
    with exiting_on_error():
        _run(stage, arguments, has_spark=is_submitted or ("SPARK_CONF_DIR" in os.environ and not is_subprocess))


def _run_many() -> None:
    """Airflow takes seconds to send the first command, in which time the frameworks are imported."""
    unwind_when_stopped()
    exit_with_parent(RESTORING_SECONDS)
    hide_gpus()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    configure_mlflow()
    sys.modules.update(hidden := dict.fromkeys(set(UNUSED_BY_KERAS) - sys.modules.keys()))  # type: ignore[arg-type]
    importlib.import_module("keras")
    for module in hidden:
        del sys.modules[module]
    importlib.import_module("mlflow.store.tracking.sqlalchemy_store")
    for line in sys.stdin:
        try:
            with exiting_on_error():
                _run(*_parse(json.loads(line)), has_spark=False)
        except SystemExit as ending:
            print(f"{ENDED}{ending.code}")
        else:
            print(f"{ENDED}0")


def main() -> None:
    start_lean()
    logging.basicConfig(format="%(message)s")
    log.setLevel(logging.INFO)
    if command := sys.argv[1:]:
        _run_one(command)
    else:
        _run_many()


if __name__ == "__main__":
    main()
