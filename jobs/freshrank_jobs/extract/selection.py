"""Decides which days a run has to read, and which of them already have records."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile

from freshrank.logs.input_files import InputFiles, history_days
from freshrank.logs.parts import Part, Wanted
from freshrank.periods import Period
from freshrank.records.manifest import delivery_of
from freshrank.spec import Spec
from freshrank.spec.logs import DAY, Logs
from freshrank.state.bundles import kept_copies
from freshrank.state.datasets import reusable_revisions
from freshrank.state.workspace import Workspace
from freshrank.storage.documents import digest
from freshrank.storage.location import Location
from freshrank_jobs.extract import duplicates
from freshrank_jobs.extract.batches import rows_by_day
from freshrank_jobs.extract.days import Days
from freshrank_jobs.extract.engine import Engine
from freshrank_jobs.extract.history import History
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
        days = [day for day, survey in read.items() if survey.joins.unjoined]
        dated = [files.source.copies(join, days) for join in logs.joins if DAY in join.path]
        sources = [*dated, *([files.logs] if logs.in_day_files else [])]
        fingerprints = {day: [listings[day].fingerprint for listings in sources] for day in days}
        return {day: digest(read[day].joins.unjoined, read[day].kept, fingerprints[day]) for day in days}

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
    known = {day: known[day] for day in known.keys() - following}
    if not spec.features.history_keys:
        return known
    history = History(workspace, spec, input_files, {day: delivery_of(revision) for day, revision in known.items()})

    def is_right(day: Period) -> bool:
        return known[day] == history.chain.revision(day) and history.chain.events(day) in history.stored

    return {day: known[day] for day in takewhile(lambda day: day in known and is_right(day), ordered)}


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
    time_bytes, today = sum(part.size // len(part.file.schema) for part in parts), input_files.day
    counts = days.inventory.engine.map_files(partial(_rows_by_day, spec.logs), parts, time_bytes)
    sizes, files = defaultdict[Period, float](float), defaultdict[Period, dict[Location, None]](dict)
    for part, rows in zip(parts, counts, strict=True):
        for day in filter(None, rows):
            sizes[day] += part.size * rows[day] / rows.total()
            files[day][part.file.location] = None
    if today not in sizes:  # Reading everything shows why.
        return Selection(days, {}, {}, None)
    history = history_days(spec, today, sizes)
    dated = [input_files.source.copies(join, history) for join in spec.logs.joins if DAY in join.path]
    sources = [{day: input_files.logs[today].only(files[day]) for day in history}, *dated]
    fingerprints = {day: digest([listings[day].fingerprint for listings in sources]) for day in history}
    known = reusable_revisions(workspace, input_files.settings, {day: fingerprints[day] for day in history[:-1]})
    known = _still_right(workspace, spec, input_files, known, history)
    unread = Counter[Period | None](day for day in history if day not in known)
    kept = [part for part, rows in zip(parts, counts, strict=True) if rows & unread or None in rows]
    only = [day for day in unread if day]
    return Selection(days.within(kept, only), known, fingerprints, dict(sizes), sum(rows.total() for rows in counts))
