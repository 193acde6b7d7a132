"""Decides which days a run has to read, and which of them already have records."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial

from freshrank.logs.input_files import InputFiles, history_days
from freshrank.logs.parts import Part, Wanted
from freshrank.periods import Period
from freshrank.records.manifest import delivery_of
from freshrank.spec import Spec
from freshrank.spec.logs import DAY, Logs
from freshrank.state.datasets import reusable_revisions
from freshrank.state.table_copies import kept_copies
from freshrank.state.workspace import Workspace
from freshrank.storage.documents import digest
from freshrank.storage.location import Location
from freshrank_jobs.extract import duplicates
from freshrank_jobs.extract.batches import rows_by_day
from freshrank_jobs.extract.days import Days
from freshrank_jobs.extract.engine import Engine
from freshrank_jobs.extract.history import still_right
from freshrank_jobs.extract.reader import Inventory
from freshrank_jobs.extract.survey import DaySurvey


@dataclass(frozen=True)
class Selection:
    days: Days  # what to read
    known: dict[Period, str]  # the revisions of the days that need no reading
    fingerprints: dict[Period, str]  # of the files of each day, as far as that is known
    sizes: dict[Period, float] | None  # each day's bytes of logs, or None if only reading them all can tell
    rows: int | None = None  # of all the days in such files

    def unjoined(self, read: Mapping[Period, DaySurvey]) -> dict[Period, str]:
        """Name what each day's rows are made of, but for undated tables, a change in which corrects no day."""
        logs, files = self.days.spec.logs, self.days.input_files
        days = [day for day, content in read.items() if content.joins.unjoined]
        dated = [files.source.copies(join, days) for join in logs.joins if DAY in join.path]
        own = {day: [each[day] for each in dated] + ([files.logs[day]] if logs.in_day_files else []) for day in days}
        return {
            day: digest(read[day].joins.unjoined, read[day].kept, [each.fingerprint for each in own[day]])
            for day in days
        }

    def deliveries(self, workspace: Workspace, read: Mapping[Period, DaySurvey]) -> dict[Period, str]:
        """Name the rows of the known days, and of those that have been read."""
        files = self.days.input_files
        earlier = {day: name for day, name in self.unjoined(read).items() if day < files.day}
        unchanged = reusable_revisions(workspace, files.settings, earlier)
        named = {day: delivery_of(revision) for day, revision in self.known.items()}
        named |= {day: survey.delivery(files.settings) for day, survey in read.items()}
        return named | {day: delivery_of(revision) for day, revision in unchanged.items()}


def unread_days(workspace: Workspace, spec: Spec, input_files: InputFiles) -> tuple[dict[Period, str], list[Period]]:
    """Return the revisions of the earlier periods whose files have not changed, and the periods that are left."""
    earlier = {day: input_files.fingerprint(day) for day in input_files.logs if day != input_files.day}
    known = reusable_revisions(workspace, input_files.settings, earlier)
    known = _still_right(workspace, spec, input_files, known, earlier)
    return known, [day for day in input_files.logs if day not in known]


def _still_right(
    workspace: Workspace, spec: Spec, input_files: InputFiles, known: dict[Period, str], days: Collection[Period]
) -> dict[Period, str]:
    """A day's duplicates and counters depend on the days before it, so those after a changed day are read again."""
    ordered = sorted(days)
    changed = (at for at, day in enumerate(ordered) if day not in known)
    following = {day for at in changed for day in ordered[at : at + 1 + duplicates.EARLIER_PERIODS]}
    return still_right(workspace, spec, input_files, {day: known[day] for day in known.keys() - following}, days)


def select(workspace: Workspace, spec: Spec, input_files: InputFiles, engine: Engine) -> Selection:
    known, periods = unread_days(workspace, spec, input_files)
    copies = [kept_copies(workspace, join) for join in spec.logs.joins]
    days = replace(Days.open(spec, input_files, Inventory(Wanted.of(spec), engine), periods), copies=copies)
    if spec.logs.by_day:
        sizes = {day: float(listing.size) for day, listing in input_files.logs.items()}
        return Selection(days, known, {day: input_files.fingerprint(day) for day in periods}, sizes)
    return _within_files(workspace, days) if days.can_skip_days else Selection(days, {}, {}, None)


def _rows_by_day(logs: Logs, part: Part) -> Counter[Period | None]:
    return sum((rows_by_day(rows, logs) for rows in part.read([logs.time or ""])), Counter())


def _within_files(workspace: Workspace, days: Days) -> Selection:
    """Of a log that holds many days, keep only the parts with rows of a day whose files have changed."""
    spec, input_files, parts = days.spec, days.input_files, days.reader.parts
    time_bytes, own_day = sum(part.size // len(part.file.schema) for part in parts), input_files.day
    counts = days.inventory.engine.map_files(partial(_rows_by_day, spec.logs), parts, time_bytes)
    sizes, files = defaultdict[Period, float](float), defaultdict[Period, dict[Location, None]](dict)
    for part, own in zip(parts, counts, strict=True):
        for day in filter(None, own):
            sizes[day] += part.size * own[day] / own.total()
            files[day][part.file.location] = None
    if own_day not in sizes:  # Reading everything shows why.
        return Selection(days, {}, {}, None)
    history = history_days(spec, own_day, sizes)
    snapshots = [input_files.source.copies(join, history) for join in spec.logs.joins if DAY in join.path]
    listings = {day: (input_files.logs[own_day].only(files[day]), *(own[day] for own in snapshots)) for day in history}
    fingerprints = {day: digest([listing.fingerprint for listing in own]) for day, own in listings.items()}
    known = reusable_revisions(workspace, input_files.settings, {day: fingerprints[day] for day in history[:-1]})
    known = _still_right(workspace, spec, input_files, known, history)
    unread = Counter[Period | None](day for day in history if day not in known)
    kept = [part for part, own in zip(parts, counts, strict=True) if own & unread or None in own]
    only = [day for day in unread if day]
    return Selection(days.within(kept, only), known, fingerprints, dict(sizes), sum(own.total() for own in counts))
