"""Names each day's revision by its rows, and publishes the records of those that are new."""

import logging
from collections.abc import Mapping, Sequence
from itertools import groupby

from freshrank.errors import FreshrankError
from freshrank.logs.input_files import READER_VERSION
from freshrank.logs.rejections import by_message
from freshrank.periods import Period
from freshrank.records.comparison import are_alike
from freshrank.records.manifest import MANIFEST, Manifest, Shard, Slice
from freshrank.records.schema import Schema
from freshrank.spec import Spec
from freshrank.spec.names import mentioned
from freshrank.state.datasets import record_receipt, reusable_revisions, unverified_revision
from freshrank_jobs.extract.cluster import Attempt
from freshrank_jobs.extract.history import Additions, History
from freshrank_jobs.extract.scan import Scan, boundaries_name
from freshrank_jobs.extract.slices import Boundaries
from freshrank_jobs.extract.survey import DaySurvey

log = logging.getLogger("freshrank")


def publish_days(
    attempt: Attempt, scan: Scan, revisions: Mapping[Period, str], history: History | None
) -> dict[Period, str]:
    """Return each day's revision. An older reader's is kept, and not learnt again, if its records prove right."""
    context, days = attempt.context, scan.selection.days
    spec, workspace, settings, surveys = days.spec, context.workspace, days.input_files.settings, scan.surveys
    verified = reusable_revisions(workspace, settings, revisions)
    new = [day for day in revisions if day not in verified and not workspace.revision(day, revisions[day]).exists()]
    earlier = {day: workspace.documents.get(Boundaries, boundaries_name(spec, day)) for day in new}
    cuts = {day: scan.cut(day) for day in new if surveys[day].kept}
    additions = Additions(history, {day: surveys[day] for day in revisions}, attempt) if history else None
    shards, written = scan.finish(
        cuts, {day: attempt.records(day) for day in cuts}, additions.work(cuts) if additions else None
    )
    manifests = {day: _manifest(spec, day, revisions[day], surveys[day], shards.get(day, [])) for day in new}
    if additions:
        additions.publish(written)
    for day, manifest in manifests.items():
        if older := unverified_revision(workspace, settings, day, scan.selection.fingerprints.get(day)):
            # Records hold no times, but the boundaries hold the last one.
            same_times = (cut := earlier[day]) is not None and cut.end[0] == surveys[day].end[0]
            theirs = workspace.manifest(day, older), workspace.revision(day, older).location
            if same_times and are_alike(
                theirs, (manifest, attempt.records(day)), days.from_joins if day != context.day else ()
            ):
                record_receipt(workspace, settings, day, revisions[day], verified.setdefault(day, older))
                continue
            log.warning("The earlier records of %s differ from its logs, which were misread or have changed", day)
        attempt.publish(attempt.records(day), workspace.revision(day, revisions[day]), MANIFEST, manifest)
    return dict(revisions) | verified


def _manifest(
    spec: Spec, day: Period, revision: str, survey: DaySurvey, shards: Sequence[tuple[int, Shard]]
) -> Manifest:
    by_slice = groupby(sorted(shards, key=lambda pair: (pair[0], pair[1].records.name)), lambda pair: pair[0])
    manifest = Manifest(
        day=day,
        revision=revision,
        columns=Schema.of(spec),
        rejected=by_message(survey.rejected),
        filtered=survey.filtered,
        duplicates=survey.duplicates,
        suspected_copies=survey.suspected_copies,
        rejected_labels=survey.rejected_labels(spec),
        as_served=[
            n for n in spec.features.columns if survey.joins.changed.intersection(mentioned(spec.logs.definition(n)))
        ],
        files=sorted(set(survey.digests.values())),
        slices=[Slice(day=day, index=index, revision=revision, shards=[s for _, s in own]) for index, own in by_slice],
        reader=READER_VERSION,
    )
    if manifest.kept != survey.kept:
        raise FreshrankError(
            f"{manifest.kept:,} of the {survey.kept:,} usable rows of {day} were written. Run it again."
        )
    return manifest
