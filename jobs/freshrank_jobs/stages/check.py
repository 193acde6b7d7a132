"""Compares the new days with recent ones, and stops the run if its own is not sound."""

from freshrank.data_checks.inspection import inspect
from freshrank.quarantine import refuse_if_excluded
from freshrank_jobs.stages.context import Context


def check(context: Context) -> str:
    refuse_if_excluded(context.day, inspect(context.workspace, context.spec, context.window()))
    return context.source
