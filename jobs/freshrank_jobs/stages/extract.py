"""Turns logs into records, in one Spark job for all the days that a run needs and lacks."""

from freshrank.state.datasets import find_input_files, is_extracted
from freshrank_jobs.context import Context


def extract(context: Context) -> str:
    input_files = find_input_files(context.workspace, context.spec, context.day)
    if not is_extracted(context.workspace, input_files):
        from freshrank_jobs.extract.job import extract_dataset

        extract_dataset(context, input_files)
    return input_files.dataset_name
