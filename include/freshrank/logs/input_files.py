"""Finds the files that a run reads, and names them by their content and by the settings that shape records."""

import re
import uuid
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from freshrank.errors import InputError
from freshrank.logs.lister import Lister
from freshrank.logs.listing import Listing
from freshrank.logs.source import Source
from freshrank.periods import Period, check_kind, day_number, periods_between, shifted
from freshrank.spec import Spec, days_in
from freshrank.spec.logs import DAY, Join
from freshrank.storage.documents import digest

DEFAULT_HISTORY_BYTES = 4 << 30
DEFAULT_QUERY_HISTORY = "7d"
# Raising this makes every pipeline learn every day again, so do it only when no earlier records can be used.
RECORDS_VERSION = 1
# Raise this when some logs were misread. Each day is then read once more, and keeps its records if they were right.
READER_VERSION = 4


@dataclass(frozen=True)
class InputFiles:
    """The files that a run for `day` would read, as they are now."""

    source: Source  # which has seen them, and gives the same answers again
    day: Period
    settings: str  # what `extraction_settings` gives
    logs: dict[Period, Listing]  # a log without {day} has one entry, under `day`
    tables: dict[Period, dict[str, Listing]]  # for each of `logs`, the query's other files
    joins: list[Listing]  # as they are for `day`
    copies: dict[Period, list[Listing]]  # for each of `logs`, its files of the joins that have {day}
    beyond_history: list[Period]
    unread: list[Period]  # the excluded days within the history
    dataset_name: str = ""
    # The quarantined days, which counters and sequences leave out, each with the delivery that is meant or None.
    uncounted: Sequence[tuple[Period, str | None]] = ()

    @classmethod
    def find(
        cls,
        spec: Spec,
        day: Period,
        excluded: Collection[Period] = (),
        may_be_under_way: bool = False,
        lister: Lister | None = None,
    ) -> "InputFiles":
        """List the files. Earlier days in `excluded` are left unread, so a broken one stops nothing."""
        source, day = Source(spec.logs, lister or Lister()), check_kind(day, spec.logs.hourly)
        logs = {day: source.listing(day) if may_be_under_way else source.require(day)}
        _require_whole_periods(source, day)
        earlier, size = _earlier_days(spec, source, day), logs[day].size
        for other in reversed(earlier):
            if not _in_reach(spec, day, other) or _is_too_much(spec, size, len(logs) - 1):
                break
            if (listing := source.listing(other)).entries or not spec.logs.path:
                logs[other], size = listing, size + listing.size
        days = history_days(spec, day, {other: listing.size for other, listing in logs.items()})
        unread = [other for other in days if other in excluded and other != day]
        logs = {other: logs[other] for other in days if other not in unread}
        tables = {other: source.tables(other) for other in logs}
        joined = [source.copies(join, joined_days(spec, source, join, day, logs)) for join in spec.logs.joins]
        dated = [by_day for by_day, join in zip(joined, spec.logs.joins, strict=True) if DAY in join.path]
        every_copy = [listing for by_day in dated for listing in by_day.values()]
        copies = {other: [by_day[other] for by_day in dated] if spec.logs.by_day else every_copy for other in logs}
        joins, beyond_history = [by_day[day] for by_day in joined], [other for other in earlier if other < days[0]]
        files = cls(source, day, extraction_settings(spec), logs, tables, joins, copies, beyond_history, unread)
        for listing in (listing for listing in files._beside_logs if not listing.entries):
            until = f" for {day} or an earlier day" * (DAY in listing.path)
            raise InputError(f"No data file is at {listing.path}{until}. Check that path in the spec.{listing.remark}")
        fingerprints: list[object] = [*map(files.fingerprint, logs), *(listing.fingerprint for listing in joins)]
        fingerprints += [*unread, READER_VERSION, *files.table_versions.values()]
        fingerprints += spec.serving.model_dump(exclude_defaults=True).items()
        # Nothing tells whether a catalog's table has changed, so the query is always run.
        fingerprints += [] if spec.logs.path else [uuid.uuid4().hex]
        return replace(files, dataset_name=f"{day}-{digest(files.settings, spec.train.history, fingerprints)}")

    def without_counting(self, uncounted: Sequence[tuple[Period, str | None]]) -> "InputFiles":
        return replace(self, uncounted=uncounted, dataset_name=f"{self.day}-{digest(self.dataset_name, uncounted)}")

    @property
    def size(self) -> int:
        return sum(listing.size for listing in (*self.logs.values(), *self._beside_logs))

    @property
    def notes(self) -> list[str]:
        """Name the files that were passed over, though they might hold rows."""
        listings = (*self.logs.values(), *self._beside_logs)
        unread = {file: entry for listing in reversed(listings) for file, entry in listing.unread.items()}
        return [Listing("", unread=unread).remark.strip()] if unread else []

    @property
    def _beside_logs(self) -> list[Listing]:
        return [*self.joins, *(listing for tables in self.tables.values() for listing in tables.values())]

    @property
    def table_versions(self) -> dict[str, str]:
        """Return the version of each Delta or Iceberg table, under the spec's key for it."""
        listings = {"logs": self.logs[self.day]} | {f"logs.joins.{at}": table for at, table in enumerate(self.joins)}
        listings |= {f"logs.tables.{name}": table for name, table in self.tables[self.day].items()}
        return {key: listing.table.version for key, listing in listings.items() if listing.table}

    def fingerprint(self, day: Period) -> str:
        listings = (self.logs[day], *self.tables[day].values(), *self.copies[day])
        return digest([listing.fingerprint for listing in listings])


def extraction_settings(spec: Spec) -> str:
    """Return a digest of everything in a spec that shapes records. Where the logs lie is not part of it."""
    paths = {"__all__": {"path"}}
    logs = spec.logs.model_dump(exclude={"path": True, "joins": paths, "tables": paths}, exclude_defaults=True)
    return digest(
        RECORDS_VERSION,
        logs,
        list(spec.labels.items()),
        spec.group,
        spec.segments,
        spec.weight,
        spec.features.model_dump(exclude_defaults=True),
        # A history that went on from days to their hours would count them twice.
        *(["hourly"] if spec.logs.hourly and spec.features.history_keys else []),
        *([("request", spec.request)] if spec.request else []),
    )


def history_days(spec: Spec, day: Period, sizes: Mapping[Period, float]) -> list[Period]:
    """Choose the days to read, oldest first, given each day's bytes of logs."""
    chosen: list[Period] = []
    total = 0.0
    for other in sorted((d for d in sizes if d <= day and _in_reach(spec, day, d)), reverse=True):
        total += sizes[other]
        if _is_too_much(spec, total, len(chosen)):
            break
        chosen.append(other)
    return chosen[::-1]


def joined_days(spec: Spec, source: Source, join: Join, day: Period, periods: Collection[Period]) -> Collection[Period]:
    """List the days to find a copy of a table for. A log that holds many days may have any since the first copy."""
    if spec.logs.by_day or DAY not in join.path:
        return periods
    first = min([day, *(period[:10] for period in source.periods(join))])
    # The day before the first has none, which tells the job that the table differs by day.
    return [shifted(first, -1), *(d for d in periods_between(first, day, hourly=False) if _in_reach(spec, day, d))]


def _earlier_days(spec: Spec, source: Source, day: Period) -> list[Period]:
    if spec.logs.sql and not spec.logs.in_day_files:
        return [shifted(day, steps) for steps in range(1 - days_in(spec.train.history or DEFAULT_QUERY_HISTORY), 0)]
    return [other for other in source.periods() if other < day]


def _require_whole_periods(source: Source, day: Period) -> None:
    """Refuse a query that would drop the rows which a period's files hold from outside that period."""
    if re.search(r"(?<!:):(start|end)\b", source.logs.sql or "") and (offset := source.offset(day)):
        raise InputError(
            f"logs.sql would lose rows by comparing with :start or :end. {source.offset_remark(offset)} "
            "Otherwise leave those comparisons out, since the query is given only the period's own files."
        )


def _is_too_much(spec: Spec, size: float, later_days: int) -> bool:
    """The day before is always read: it holds the last run's holdout, which is yet to be learnt."""
    return spec.train.history is None and size > DEFAULT_HISTORY_BYTES and later_days >= 2


def _in_reach(spec: Spec, day: Period, other: Period) -> bool:
    history = spec.train.history
    return history is None or history == "all" or day_number(day) - day_number(other) < days_in(history) - 1e-6
