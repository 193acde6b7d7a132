"""Names each day's revision by its rows, and writes and publishes the records of those that are new."""

import logging
import shutil
from collections.abc import Collection, Mapping
from functools import partial
from itertools import groupby

from pyspark.sql import DataFrame

from freshrank.errors import FreshrankError
from freshrank.logs.input_files import READER_VERSION
from freshrank.logs.rejections import by_message
from freshrank.periods import Period
from freshrank.records.manifest import MANIFEST, Manifest, Shard, Slice
from freshrank.records.schema import Schema
from freshrank.spec import Spec
from freshrank.spec.names import mentioned
from freshrank.state.datasets import record_receipt, reusable_revisions, unverified_revision
from freshrank.storage.documents import digest
from freshrank.storage.files import attempt_path
from freshrank_jobs.context import Context
from freshrank_jobs.extract.batches import Batcher
from freshrank_jobs.extract.cluster import require_wanted
from freshrank_jobs.extract.history import Additions, History
from freshrank_jobs.extract.survey import Boundaries, DaySurvey
from freshrank_jobs.extract.verification import are_alike
from freshrank_jobs.extract.writing import DayToWrite, ShardName, write_shards

log = logging.getLogger("freshrank")


def publish_days(
    context: Context,
    settings: str,
    given: DataFrame,
    batcher: Batcher,
    days: Mapping[Period, DaySurvey],
    from_joins: Collection[str],
    history: History | None,
) -> dict[Period, str]:
    """Return each day's revision. An older reader's is kept, and not learnt again, if its records prove right."""
    workspace = context.workspace
    revisions = {day: history.chain.revision(day) if history else days[day].delivery(settings) for day in days}
    verified = reusable_revisions(workspace, settings, revisions)
    new = {
        day: days[day] for day in days if day not in verified and not workspace.revision(day, revisions[day]).exists()
    }
    earlier = {day: workspace.documents.get(Boundaries, _boundaries_name(context, day)) for day in new}
    attempt = attempt_path(workspace.root / "records/days")
    places = {day: workspace.revision(day, revisions[day]).claim() for day in new}
    layout = {
        day: DayToWrite(content.kept, _boundaries(context, day, content), places[day] or attempt / day)
        for day, content in new.items()
        if content.kept
    }
    try:
        additions = history and Additions(history, days, attempt)
        work = additions.work(layout, given.sparkSession.sparkContext.defaultParallelism) if additions else None
        shards, written = write_shards(given, batcher, layout, work) if layout or work else ({}, [])
        manifests = {day: _manifest(context.spec, day, revisions[day], new[day], shards) for day in new}
        if additions:
            additions.publish(context, written)
        for day, content in new.items():
            manifest = manifests[day]
            # Records hold no times, but the boundaries hold the last one.
            same_times = (boundaries := earlier[day]) is not None and boundaries.end[0] == content.end[0]
            if older := unverified_revision(workspace, settings, day):
                theirs = workspace.manifest(day, older), workspace.revision(day, older).location
                ours, ignored = (manifest, places[day] or attempt / day), from_joins if day != context.day else ()
                if same_times and are_alike(theirs, ours, ignored):
                    record_receipt(workspace, settings, day, revisions[day], verified.setdefault(day, older))
                    continue
                log.warning("The earlier records of %s differ from its logs, which were misread or have changed", day)
            manifest.write(attempt / day / MANIFEST)
            workspace.revision(day, revisions[day]).publish(
                attempt / day, places[day], partial(require_wanted, context)
            )
    finally:
        shutil.rmtree(attempt, ignore_errors=True)
    return revisions | verified


def _boundaries_name(context: Context, day: Period) -> str:
    return f"{day}/boundaries-{digest(context.spec.logs.timing)}"


def _boundaries(context: Context, day: Period, content: DaySurvey) -> Boundaries:
    documents, name = context.workspace.documents, _boundaries_name(context, day)
    with context.workspace.transaction():
        boundaries = content.boundaries(documents.get(Boundaries, name))
        documents.put(name, boundaries)
    return boundaries


def _manifest(
    spec: Spec, day: Period, revision: str, content: DaySurvey, shards: Mapping[ShardName, Shard]
) -> Manifest:
    names = sorted((name for name in shards if name.day == day), key=lambda name: (name.slice, name.part))
    manifest = Manifest(
        day=day,
        revision=revision,
        columns=Schema.of(spec),
        rejected=by_message(content.rejected),
        filtered=content.filtered,
        duplicates=content.duplicates,
        suspected_copies=content.suspected_copies,
        rejected_labels=content.rejected_labels(spec),
        as_served=[
            n for n in spec.features.columns if content.joins.changed.intersection(mentioned(spec.logs.definition(n)))
        ],
        files=content.digests,
        slices=[
            Slice(day=day, index=index, revision=revision, shards=[shards[name] for name in group])
            for index, group in groupby(names, key=lambda name: name.slice)
        ],
        reader=READER_VERSION,
    )
    if manifest.kept != content.kept:
        raise FreshrankError(
            f"The logs of {day} had {content.kept:,} usable rows and then {manifest.kept:,}: they changed "
            "while they were read. Run again once they are complete."
        )
    return manifest
