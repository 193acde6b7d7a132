"""Turns logs into records, in one Spark job for all the days that a run needs and lacks.

If the live model has other features, a second job makes its records too, so that the gate can compare the two.
"""

import logging
from dataclasses import replace

from freshrank.errors import InputError
from freshrank.logs.input_files import InputFiles
from freshrank.logs.lister import Lister
from freshrank.spec import Spec
from freshrank.state.datasets import (
    BaselineDataset,
    baseline_dataset_name,
    find_input_files,
    is_extracted,
    unextracted_baseline,
)
from freshrank_jobs.context import Context

log = logging.getLogger("freshrank")


def extract(context: Context) -> str:
    lister = Lister()
    input_files = _extract(context, lister)
    if theirs := unextracted_baseline(context.workspace, context.spec, input_files):
        name = baseline_dataset_name(input_files.dataset_name, theirs)
        context.workspace.documents.put(name, _for_baseline(context, theirs, lister))
    return input_files.dataset_name


def _extract(context: Context, lister: Lister, is_baseline: bool = False) -> InputFiles:
    input_files = find_input_files(context.workspace, context.spec, context.day, lister)
    if is_extracted(context.workspace, input_files):
        return input_files
    from freshrank_jobs.extract.job import extract_dataset

    return extract_dataset(context, input_files, is_baseline)


def _for_baseline(context: Context, theirs: Spec, lister: Lister) -> BaselineDataset:
    ours = context.spec
    if theirs.logs.timing != ours.logs.timing:
        return BaselineDataset(dataset=None, problem="Its time settings or its query differ, and so would its rows.")
    if ours.logs.sql and theirs.labels != ours.labels:
        return BaselineDataset(dataset=None, problem="A query's rows cannot be matched once their labels change.")
    log.info("The live model has other features. Extracting those too, to compare it on the same rows.")
    moved = theirs.model_copy(update={"logs": theirs.logs.model_copy(update={"path": ours.logs.path})})
    try:
        input_files = _extract(replace(context, spec=moved), lister, is_baseline=True)
        return BaselineDataset(dataset=input_files.dataset_name)
    except InputError as error:
        log.warning("The live model cannot be compared, since its spec no longer fits the logs. %s", error)
        return BaselineDataset(dataset=None, problem=f"Its spec no longer fits the logs: {error}")
