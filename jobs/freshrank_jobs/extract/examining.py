"""What is done once for a spec, before its first records: the look for leaks, and the choice of crosses."""

from itertools import islice

from pyspark.sql import SparkSession

from freshrank.lifecycle.datasets import DatasetVersion
from freshrank.logs.input_files import InputFiles, extraction_settings
from freshrank.state.datasets import FoundCrosses
from freshrank.state.runs import lineage_before
from freshrank.storage.documents import Document, digest
from freshrank_jobs.context import Context
from freshrank_jobs.extract.cluster import supervised
from freshrank_jobs.extract.crossing import crossable, find_crosses
from freshrank_jobs.extract.first_pass import rows_to_read
from freshrank_jobs.extract.frames import CANNOT_READ, translate_errors
from freshrank_jobs.extract.job import offering_exclusion, session_for
from freshrank_jobs.extract.leaks import require_no_leak


class LeakCheck(Document):
    """No feature of the spec that this is named after depends on its row's label."""

    KIND = "leak_check"


def examine_spec(context: Context, input_files: InputFiles) -> bool:
    """Return whether crosses have been chosen just now, which gives the records other names."""
    spec, workspace = context.spec, context.workspace
    documents, settings = workspace.documents, extraction_settings(spec)
    with supervised(spark := session_for(context), context):
        if not documents.has(LeakCheck, name := digest(settings, spec.gate.trusted)):
            with translate_errors(*CANNOT_READ):
                if require_no_leak(spec, input_files, lambda: spark):
                    documents.put(name, LeakCheck())
        if spec.features.wide_crosses != "auto" or len(crossable(spec)) < 2 or documents.has(FoundCrosses, settings):
            return False
        found = _crosses(context, spark, input_files)
    with workspace.transaction():
        if found is not None and not documents.has(FoundCrosses, settings):
            documents.put(settings, FoundCrosses(crosses=found))
    return bool(found)


def _crosses(context: Context, spark: SparkSession, input_files: InputFiles) -> list[list[str]] | None:
    """An edit keeps the live model's crosses where it can, so that the gate compares the edit and nothing else."""
    spec, workspace = context.spec, context.workspace
    if any(
        each.settings == input_files.settings for _, each in islice(workspace.documents.descending(DatasetVersion), 3)
    ):
        return []  # It has records without crosses.
    with offering_exclusion(context.day, input_files.logs), translate_errors(*CANNOT_READ):
        _, batcher, given = rows_to_read(spark, workspace, spec, input_files)
        found = find_crosses(spec, input_files, given, batcher)
    live = lineage_before(workspace, context.day).baseline
    if found is None or live is None or (theirs := live.plan.spec.features.wide_crosses) == "auto":
        return found
    kept = [cross for cross in theirs if set(cross) <= set(crossable(spec)) and cross not in spec.features.crosses]
    return [*kept, *(pair for pair in found if set(pair) not in map(set, kept))][: max(len(kept), len(found))]
