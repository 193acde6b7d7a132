"""Makes a snapshot from the newest logs, whose last period may still be under way. It writes no records."""

import math
from dataclasses import replace
from datetime import datetime

from freshrank.history.clock import EPOCH, Clock, micros, moment
from freshrank.logs.input_files import InputFiles
from freshrank.logs.source import Source
from freshrank.periods import Period, day_number, shifted
from freshrank.state.quarantine import Quarantine
from freshrank.state.snapshots import Snapshot, fit_of
from freshrank.state.table_copies import recent_profiles
from freshrank_jobs.context import Context
from freshrank_jobs.extract import rejects
from freshrank_jobs.extract.bundle import bundle_tables
from freshrank_jobs.extract.cluster import attempted
from freshrank_jobs.extract.history import History
from freshrank_jobs.extract.join_checks import require_sound_tables
from freshrank_jobs.extract.scan import Scan
from freshrank_jobs.extract.selection import select


def newest_snapshot(context: Context, live: Snapshot, now: datetime) -> Snapshot:
    """`context` has the live model's day and spec. The cutoff never passes the logs, so an outage empties no window."""
    spec, workspace, clock = context.spec, context.workspace, Clock.of(context.spec)
    allowed = clock.last_cutoff(micros(now - spec.logs.delay - EPOCH))
    input_files = _files_until(context, clock.period_of(allowed - 1))
    with attempted(context) as attempt:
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
