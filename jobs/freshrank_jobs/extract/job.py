"""The job: list the days that lack records, read them in one pass, check their rows, and publish what is new.

A refresh takes the same steps for the newest logs, and publishes only a snapshot.
"""

import logging
import math
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime
from itertools import groupby

from freshrank.errors import FreshrankError
from freshrank.history.clock import EPOCH, Clock, micros, moment
from freshrank.lifecycle.plan import DatasetVersion
from freshrank.logs.input_files import READER_VERSION, InputFiles, extraction_settings, history_days
from freshrank.logs.rejections import by_message
from freshrank.logs.source import Source
from freshrank.periods import Period, day_number, shifted
from freshrank.records.comparison import are_alike
from freshrank.records.manifest import MANIFEST, Manifest, Shard, Slice
from freshrank.records.schema import Schema
from freshrank.spec import Spec
from freshrank.spec.common import mentioned
from freshrank.state.bundles import recent_profiles, record_profile, record_types
from freshrank.state.datasets import (
    as_extracted,
    find_input_files,
    record_receipt,
    reusable_revisions,
    unverified_revision,
)
from freshrank.state.quarantine import Quarantine
from freshrank.state.releases import Snapshot, fit_of
from freshrank.storage.documents import Document, digest
from freshrank_jobs.context import Context
from freshrank_jobs.extract import rejects
from freshrank_jobs.extract.bundle import bundle_tables
from freshrank_jobs.extract.cluster import Attempt, attempted
from freshrank_jobs.extract.cross_search import choose_crosses
from freshrank_jobs.extract.days import Days
from freshrank_jobs.extract.history import History
from freshrank_jobs.extract.join_checks import join_notes, require_no_hindsight, require_sound_tables
from freshrank_jobs.extract.leak_check import require_no_leak
from freshrank_jobs.extract.scan import Scan, boundaries_name
from freshrank_jobs.extract.selection import select, unread_days
from freshrank_jobs.extract.slices import Boundaries
from freshrank_jobs.extract.survey import DaySurvey

log = logging.getLogger("freshrank")


class LeakCheck(Document):
    """No feature of the spec that this is named after depends on its row's label."""

    KIND = "leak_check"


def extract_dataset(context: Context, input_files: InputFiles, is_baseline: bool = False) -> InputFiles:
    """Return the files under the dataset's name, which is another if crosses have been chosen just now."""
    workspace, spec = context.workspace, as_extracted(context.workspace, context.spec)
    with attempted(context, input_files.size) as attempt, ThreadPoolExecutor(1) as meanwhile:
        engine, unread = attempt.engine, unread_days(workspace, spec, input_files)[1]
        meanwhile.submit(engine.warm_up, sum(input_files.logs[day].size for day in unread))
        name = digest(extraction_settings(context.spec), spec.gate.trusted)
        needs_check = not (is_baseline or workspace.documents.has(LeakCheck, name))
        if needs_check and require_no_leak(spec, input_files, engine.spark):
            workspace.documents.put(name, LeakCheck())
        with _offering_exclusion(context.day, unread):
            selection = select(workspace, spec, input_files, engine)
            if not is_baseline and choose_crosses(workspace, context.spec, selection.days):
                spec = as_extracted(workspace, context.spec)
                input_files = find_input_files(workspace, spec, context.day, input_files.source.lister)
                if selection.known:
                    selection = select(workspace, spec, input_files, engine)
                selection = replace(selection, days=selection.days.with_crosses(spec, input_files))
            scan = Scan.of(workspace, selection, attempt.records)
        dataset = _dataset(replace(context, spec=spec), attempt, scan)
        with workspace.transaction():
            attempt.require_wanted()
            workspace.documents.put(input_files.dataset_name, dataset)
    return input_files


def _dataset(context: Context, attempt: Attempt, scan: Scan) -> DatasetVersion:
    """Check the days that are within the history, publish them, and describe the result."""
    spec, workspace, selection = context.spec, context.workspace, scan.selection
    days, input_files, clock = selection.days, selection.days.input_files, Clock.of(context.spec)
    rejects.require_usable(context, input_files, scan.surveys, selection.rows)
    dated = {day: survey for day, survey in scan.surveys.items() if day}
    # The bytes of a log that holds many days are divided among them, in proportion to their rows.
    size, rows = input_files.logs[context.day].size, max(sum(survey.rows for survey in dated.values()), 1)
    sizes = selection.sizes or {day: size * survey.rows / rows for day, survey in dated.items()}
    in_reach = history_days(spec, context.day, sizes)
    notes = _check(context, days, surveys := {day: dated[day] for day in in_reach if day in dated})

    deliveries = selection.deliveries(workspace, surveys)
    cutoff = min(clock.end(context.day), clock.last_cutoff(micros(datetime.now(UTC) - EPOCH)))
    history = History(workspace, spec, input_files, deliveries, cutoff) if spec.features.history_keys else None
    names = {day: history.chain.revision(day) if history else deliveries[day] for day in surveys}
    revisions = _publish(attempt, scan, names, history)
    if history:
        history.record()
    for day, fingerprint in (*selection.fingerprints.items(), *selection.unjoined(surveys).items()):
        if day in revisions:
            record_receipt(workspace, input_files.settings, day, fingerprint, revisions[day])
    revisions = dict(sorted((selection.known | revisions).items()))
    read = [part.size for part in days.reader.parts] if days.only else [input_files.logs[d].size for d in days.periods]
    readers = [days.reader, *(reader for reader, _ in days.joined)]
    record_types(workspace, spec, (part for reader in readers for part in reader.parts))
    return DatasetVersion(
        day=context.day,
        settings=input_files.settings,
        found_crosses=[] if spec.features.wide_crosses == "auto" else spec.features.wide_crosses,
        revisions=revisions,
        sizes={day: sizes[day] for day in revisions},
        beyond_history=input_files.beyond_history + sorted(day for day in sizes if day < in_reach[0]),
        unread=input_files.unread,
        bytes_read=sum(read),
        table_versions=input_files.table_versions,
        undated=by_message(scan.surveys.get(None, DaySurvey()).rejected),
        snapshot=history.snapshot if history else None,
        snapshot_cutoff=moment(cutoff) if history else None,
        joined_tables=bundle_tables(context, days, cutoff),
        notes=notes,
    )


def _check(context: Context, days: Days, surveys: Mapping[Period, DaySurvey]) -> list[str]:
    """Refuse unusable rows and broken tables, and return the notes on what may be wrong."""
    spec, workspace, settings, today = context.spec, context.workspace, days.input_files.settings, surveys[context.day]
    with _offering_exclusion(context.day, surveys):
        for day in sorted(surveys.keys() - {context.day, *Quarantine(workspace).excluded_in_any_revision()}):
            rejects.require_fit(surveys[day], surveys[day].rows, 1, f"rows of {day}")
    require_no_hindsight(spec, (survey.joins for survey in surveys.values()))
    notes = [*rejects.empty_columns(spec, today), *days.input_files.notes]
    if spec.logs.joins:
        require_sound_tables(spec, today.joins, recent_profiles(workspace, settings, context.day))
        for day, survey in surveys.items():
            record_profile(workspace, settings, day, survey.joins.profile, replace=day == context.day)
        notes = [*join_notes(spec, days.origins(days.inventory.engine.spark), today.joins), *notes]
    for note in notes:
        log.warning("%s", note)
    return notes


def _publish(attempt: Attempt, scan: Scan, names: Mapping[Period, str], history: History | None) -> dict[Period, str]:
    """Return each day's revision. An older reader's is kept, and not learnt again, if its records prove right."""
    context, days = attempt.context, scan.selection.days
    spec, workspace, settings, surveys = days.spec, context.workspace, days.input_files.settings, scan.surveys
    verified = reusable_revisions(workspace, settings, names)
    new = [day for day in names if day not in verified and not workspace.revision(day, names[day]).exists()]
    earlier = {day: workspace.documents.get(Boundaries, boundaries_name(spec, day)) for day in new}
    cuts = {day: scan.cut(day) for day in new if surveys[day].kept}
    counters = history.plan(attempt, {day: surveys[day] for day in names}, cuts) if history else None
    shards, written = scan.finish(cuts, {day: attempt.records(day) for day in cuts}, counters)
    manifests = {day: _manifest(spec, day, names[day], surveys[day], shards.get(day, [])) for day in new}
    if history and counters:
        history.publish(attempt, counters, written)
    for day, manifest in manifests.items():
        if older := unverified_revision(workspace, settings, day, scan.selection.fingerprints.get(day)):
            # Records hold no times, but the boundaries hold the last one.
            same_times = (cut := earlier[day]) is not None and cut.end[0] == surveys[day].end[0]
            old = workspace.manifest(day, older), workspace.revision(day, older).location
            ignored = days.from_joins if day != context.day else set()
            if same_times and are_alike(old, (manifest, attempt.records(day)), ignored):
                record_receipt(workspace, settings, day, names[day], verified.setdefault(day, older))
                continue
            log.warning("The earlier records of %s differ from its logs, which were misread or have changed", day)
        attempt.publish(attempt.records(day), workspace.revision(day, names[day]), MANIFEST, manifest)
    return dict(names) | verified


def _manifest(spec: Spec, day: Period, revision: str, survey: DaySurvey, shards: list[tuple[int, Shard]]) -> Manifest:
    if (written := sum(shard.rows for _, shard in shards)) != survey.kept:
        raise FreshrankError(f"{written:,} of the {survey.kept:,} usable rows of {day} were written. Run it again.")
    by_slice = groupby(sorted(shards, key=lambda pair: (pair[0], pair[1].records.name)), lambda pair: pair[0])
    changed = survey.joins.changed
    return Manifest(
        day=day,
        revision=revision,
        columns=Schema.of(spec),
        rejected=by_message(survey.rejected),
        filtered=survey.filtered,
        duplicates=survey.duplicates,
        suspected_copies=survey.suspected_copies,
        rejected_labels=survey.rejected_labels(spec),
        as_served=[name for name in spec.features.columns if changed & set(mentioned(spec.logs.definition(name)))],
        files=sorted(set(survey.digests.values())),
        slices=[Slice(day=day, index=at, revision=revision, shards=[s for _, s in pairs]) for at, pairs in by_slice],
        reader=READER_VERSION,
    )


@contextmanager
def _offering_exclusion(today: Period, days: Collection[Period]) -> Iterator[None]:
    """Add the way out to an error from reading, if the broken file may belong to an earlier day."""
    try:
        yield
    except FreshrankError as error:
        if set(days) == {today}:
            raise
        advice = f"If an earlier day than {today} cannot be repaired, `freshrank exclude` lets runs go on without it."
        raise type(error)(f"{error} {advice}") from None


def newest_snapshot(context: Context, live: Snapshot, now: datetime) -> Snapshot:
    """Make a snapshot from the newest logs, whose last period may still be under way.

    `context` has the live model's day and spec. The cutoff never passes the logs, so an outage empties no window.
    """
    spec, workspace, clock = context.spec, context.workspace, Clock.of(context.spec)
    allowed = clock.last_cutoff(micros(now - spec.logs.delay - EPOCH))
    input_files = _files_until(context, clock.period_of(allowed - 1))
    with attempted(context, input_files.size) as attempt:
        scan = Scan.of(workspace, select(workspace, spec, input_files, attempt.engine), None)
        days = {day: survey for day, survey in scan.surveys.items() if day and context.day <= day <= input_files.day}
        logged = max((survey.end[0] for survey in days.values() if survey.kept), default=0)
        cutoff = max(min(clock.next_cutoff(logged), allowed), micros(live.cutoff - EPOCH))
        for day in sorted(days)[-1:]:
            require_sound_tables(spec, days[day].joins, recent_profiles(workspace, input_files.settings, day))
        tables_at = cutoff if spec.features.history_keys else micros(now - EPOCH)
        tables = bundle_tables(replace(context, day=input_files.day), scan.selection.days, tables_at)
        if not spec.features.history_keys:
            return Snapshot(fits=fit_of(spec), cutoff=moment(cutoff), history=None, joined_tables=tables)
        last_day = clock.period_of(cutoff - 1)
        days = {day: survey for day, survey in days.items() if day <= last_day}
        deliveries = scan.selection.deliveries(workspace, days)
        for day, survey in days.items():
            if not {(day, None), (day, deliveries[day])} & set(input_files.uncounted):
                rejects.require_fit(survey, survey.rows, rejects.MAX_REJECTED_SHARE, f"rows of {day}")
        history = History(workspace, spec, replace(input_files, day=last_day), deliveries, cutoff)
        if counters := history.plan(attempt, days, []):
            history.publish(attempt, counters, scan.finish({}, {}, counters)[1])
    return Snapshot(fits=fit_of(spec), cutoff=moment(cutoff), history=history.snapshot, joined_tables=tables)


def _files_until(context: Context, last: Period) -> InputFiles:
    """List the logs from the live model's day on. Those that a run has extracted will not be read again."""
    spec, quarantine = context.spec, Quarantine(context.workspace)
    source = Source(spec.logs)
    logged = (period for period in reversed(source.periods()) if period <= last and source.listing(period).files)
    day = max(context.day, next(logged, context.day) if spec.logs.in_day_files else last)
    span = math.floor(day_number(day) - day_number(context.day)) + 1
    since_live = spec.model_copy(update={"train": spec.train.model_copy(update={"history": f"{span}d"})})
    excluded = quarantine.excluded_in_any_revision()
    input_files = InputFiles.find(since_live, day, excluded, may_be_under_way=True, lister=source.lister)
    return input_files.without_counting(quarantine.uncounted_before(shifted(day, 1)))
