"""The job: read the days that lack records, check their rows, and publish those that are new."""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from itertools import groupby

from freshrank.data_checks.joins import join_notes, require_no_hindsight, require_sound_tables
from freshrank.errors import FreshrankError
from freshrank.history.clock import EPOCH, Clock, micros, moment
from freshrank.lifecycle.datasets import DatasetVersion
from freshrank.logs.input_files import READER_VERSION, InputFiles, extraction_settings, history_days
from freshrank.logs.rejections import by_message
from freshrank.periods import Period
from freshrank.records.comparison import are_alike
from freshrank.records.manifest import MANIFEST, Manifest, Shard, Slice
from freshrank.records.schema import Schema
from freshrank.spec import Spec
from freshrank.spec.names import mentioned
from freshrank.state.datasets import (
    as_extracted,
    find_input_files,
    record_receipt,
    reusable_revisions,
    unverified_revision,
)
from freshrank.state.logged_types import record_types
from freshrank.state.quarantine import Quarantine
from freshrank.state.table_copies import recent_profiles, record_profile
from freshrank.storage.documents import Document, digest
from freshrank_jobs.context import Context
from freshrank_jobs.extract import rejects
from freshrank_jobs.extract.bundle import bundle_tables
from freshrank_jobs.extract.cluster import Attempt, attempted
from freshrank_jobs.extract.cross_search import choose_crosses
from freshrank_jobs.extract.days import Days
from freshrank_jobs.extract.engine import Engine
from freshrank_jobs.extract.history import Additions, History
from freshrank_jobs.extract.leak_check import require_no_leak
from freshrank_jobs.extract.scan import Scan, boundaries_name
from freshrank_jobs.extract.selection import select, unread_days
from freshrank_jobs.extract.slices import Boundaries
from freshrank_jobs.extract.survey import DaySurvey

log = logging.getLogger("freshrank")
log = logging.getLogger("freshrank")


class LeakCheck(Document):
    """No feature of the spec that this is named after depends on its row's label."""

    KIND = "leak_check"


def extract_dataset(context: Context, input_files: InputFiles, is_baseline: bool = False) -> InputFiles:
    """Return the files under the dataset's name, which is another if crosses have been chosen just now."""
    workspace, spec = context.workspace, as_extracted(context.workspace, context.spec)
    with attempted(context) as attempt, ThreadPoolExecutor(1) as meanwhile:
        engine, unread = attempt.engine, unread_days(workspace, spec, input_files)[1]
        meanwhile.submit(engine.warm_up, sum(input_files.logs[day].size for day in unread))
        is_checked = workspace.documents.has(
            LeakCheck, name := digest(extraction_settings(context.spec), spec.gate.trusted)
        )
        if not (is_baseline or is_checked) and require_no_leak(spec, input_files, lambda: engine.spark):
            workspace.documents.put(name, LeakCheck())
        with offering_exclusion(context.day, unread):
            selection = select(workspace, spec, input_files, engine)
            if not is_baseline and choose_crosses(workspace, context.spec, selection.days):
                spec = as_extracted(workspace, context.spec)
                input_files = find_input_files(workspace, spec, context.day, input_files.source.lister)
                if selection.known:
                    selection = select(workspace, spec, input_files, engine)
                selection = replace(selection, days=selection.days.with_crosses(spec, input_files))
            scan = Scan.of(engine, workspace, selection, attempt.records)
        dataset = _published(replace(context, spec=spec), attempt, scan)
        with workspace.transaction():
            attempt.require_wanted()
            workspace.documents.put(input_files.dataset_name, dataset)
    return input_files


def _published(context: Context, attempt: Attempt, scan: Scan) -> DatasetVersion:
    spec, workspace, engine = context.spec, context.workspace, attempt.engine
    selection, found, input_files = scan.selection, scan.surveys, scan.selection.days.input_files
    rejects.require_usable(context, input_files, found, selection.rows)
    dated = {day: content for day, content in found.items() if day}
    sizes = selection.sizes or _shares(input_files, dated)
    in_reach = history_days(spec, context.day, sizes)
    days = {day: dated[day] for day in in_reach if day in dated}
    with offering_exclusion(context.day, days):
        for day in sorted(days.keys() - {context.day, *Quarantine(workspace).excluded_in_any_revision()}):
            rejects.require_fit(days[day], days[day].rows, 1, f"rows of {day}")
    require_no_hindsight(spec, (content.joins for content in days.values()))
    notes = _checked_joins(context, engine, selection.days, days) if spec.logs.joins else []
    notes += [*rejects.empty_columns(spec, days[context.day]), *input_files.notes]
    for note in notes:
        log.warning("%s", note)
    deliveries, clock = selection.deliveries(workspace, days), Clock.of(spec)
    cutoff = min(clock.end(context.day), clock.last_cutoff(micros(datetime.now(UTC) - EPOCH)))
    history = History(workspace, spec, input_files, deliveries, cutoff) if spec.features.history_keys else None
    names = {day: history.chain.revision(day) if history else deliveries[day] for day in days}
    revisions = publish_days(attempt, scan, names, history)
    if history:
        history.record()
    for day, fingerprint in (*selection.fingerprints.items(), *selection.unjoined(days).items()):
        if day in revisions:
            record_receipt(workspace, input_files.settings, day, fingerprint, revisions[day])
    revisions = dict(sorted((selection.known | revisions).items()))
    read = [input_files.logs[day].size for day in selection.days.periods]
    readers = [selection.days.reader, *(reader for reader, _ in selection.days.joined)]
    record_types(workspace, spec, (part for reader in readers for part in reader.parts))
    return DatasetVersion(
        day=context.day,
        settings=input_files.settings,
        found_crosses=[] if spec.features.wide_crosses == "auto" else spec.features.wide_crosses,
        revisions=revisions,
        sizes={day: sizes[day] for day in revisions},
        beyond_history=input_files.beyond_history + sorted(day for day in sizes if day < in_reach[0]),
        unread=input_files.unread,
        bytes_read=sum([part.size for part in selection.days.reader.parts] if selection.days.only else read),
        table_versions=input_files.table_versions,
        undated=by_message(found.get(None, DaySurvey()).rejected),
        snapshot=history.snapshot if history else None,
        snapshot_cutoff=moment(cutoff) if history else None,
        joined_tables=bundle_tables(context, engine, selection.days, cutoff),
        notes=notes,
    )


@contextmanager
def offering_exclusion(own_day: Period, days: Collection[Period]) -> Iterator[None]:
    """Add the way out to an error from reading, if the broken file may belong to an earlier day."""
    try:
        yield
    except FreshrankError as error:
        if set(days) == {own_day}:
            raise
        advice = f"If an earlier day than {own_day} cannot be repaired, `freshrank exclude` lets runs go on without it."
        raise type(error)(f"{error} {advice}") from None


def _checked_joins(context: Context, engine: Engine, days: Days, found: Mapping[Period, DaySurvey]) -> list[str]:
    """Refuse a table that has broken, and return the notes on those that may have."""
    spec, workspace, own = context.spec, context.workspace, found[context.day].joins
    require_sound_tables(spec, own, recent_profiles(workspace, days.input_files.settings, context.day))
    for day, content in found.items():
        record_profile(workspace, days.input_files.settings, day, content.joins.profile, replace=day == context.day)
    return join_notes(spec, days.origins(lambda: engine.spark), own)


def _shares(input_files: InputFiles, found: dict[Period, DaySurvey]) -> dict[Period, float]:
    """Divide the bytes of a log that holds many days among them, in proportion to their rows."""
    total = max(sum(content.rows for content in found.values()), 1)
    return {day: input_files.logs[input_files.day].size * content.rows / total for day, content in found.items()}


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
