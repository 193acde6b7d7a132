"""Finds the files that a run reads, and names them by their content and by the settings that shape records."""

import uuid
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from freshrank.errors import InputError
from freshrank.logs.sources import Listing, days_on_disk, list_day, list_snapshots, list_tables, require_day
from freshrank.periods import Period, check_kind, day_number, periods_between, shifted
from freshrank.spec import Spec, days_in
from freshrank.spec.logs import DAY, Join
from freshrank.storage.documents import digest

DEFAULT_HISTORY_BYTES = 4 << 30
DEFAULT_QUERY_HISTORY = "7d"
# Raising this makes every pipeline learn every day again, so do it only when no earlier records can be used.
RECORDS_VERSION = 1
# Raise this when some logs were misread. Each day is then read once more, and keeps its records if they were right.
READER_VERSION = 3


@dataclass(frozen=True)
class InputFiles:
    """The files that a run for `day` would read, as they are now."""

    day: Period
    settings: str  # what `extraction_settings` gives
    logs: dict[Period, Listing]  # a log without {day} has one entry, under `day`
    tables: dict[Period, dict[str, Listing]]  # for each of `logs`, the query's other files
    joins: list[Listing]  # as they are for `day`
    snapshots: dict[Period, list[Listing]]  # for each of `logs`, its files of the joins that have {day}
    beyond_history: list[Period]
    unread: list[Period]  # the excluded days within the history
    dataset_name: str = ""
    # The quarantined days, which counters and sequences leave out, each with the delivery that is meant or None.
    uncounted: Sequence[tuple[Period, str | None]] = ()

    @classmethod
    def find(
        cls, spec: Spec, day: Period, excluded: Collection[Period] = (), may_be_under_way: bool = False
    ) -> "InputFiles":
        """List the files. Earlier days in `excluded` are left unread, so a broken one stops nothing."""
        logs = {day: (list_day if may_be_under_way else require_day)(spec.logs, check_kind(day, spec.logs.hourly))}
        earlier = _earlier_days(spec, day)
        in_reach = {other: list_day(spec.logs, other) for other in earlier if _in_reach(spec, day, other)}
        logs |= {other: listing for other, listing in in_reach.items() if listing.files or not spec.logs.path}
        days = history_days(spec, day, {other: listing.size for other, listing in logs.items()})
        unread = [other for other in days if other in excluded and other != day]
        logs = {other: logs[other] for other in days if other not in unread}
        tables = {other: list_tables(spec.logs, other) for other in logs}
        dated = [list_snapshots(join, joined_days(spec, join, day, logs)) for join in spec.logs.joins]
        joins = [own[day] for own in dated]
        snapshots = {
            other: [
                listing
                for own, join in zip(dated, spec.logs.joins, strict=True)
                for listing in ([own[other]] if spec.logs.by_day else own.values())
                if DAY in join.path
            ]
            for other in logs
        }
        for listing in (*joins, *(listing for own in tables.values() for listing in own.values())):
            if not listing.files:
                until = f" for {day} or an earlier day" * (DAY in listing.path)
                raise InputError(f"No data file is at {listing.path}{until}. Check that path in the spec.")
        beyond_history = [other for other in earlier if other < days[0]]
        found = cls(day, extraction_settings(spec), logs, tables, joins, snapshots, beyond_history, unread)
        fingerprints: list[object] = [
            *map(found.fingerprint, logs),
            *(listing.fingerprint for listing in joins),
            *unread,
        ]
        fingerprints += [READER_VERSION, *found.table_versions.values()]
        fingerprints += spec.serving.model_dump(exclude_defaults=True).items()
        # Nothing tells whether a catalog's table has changed, so the query is always run.
        fingerprints += [] if spec.logs.path else [uuid.uuid4().hex]
        return replace(found, dataset_name=f"{day}-{digest(found.settings, spec.train.history, fingerprints)}")

    def without_counting(self, uncounted: Sequence[tuple[Period, str | None]]) -> "InputFiles":
        return replace(self, uncounted=uncounted, dataset_name=f"{self.day}-{digest(self.dataset_name, uncounted)}")

    @property
    def size(self) -> int:
        others = (listing for own in self.tables.values() for listing in own.values())
        return sum(listing.size for listing in (*self.logs.values(), *others, *self.joins))

    @property
    def table_versions(self) -> dict[str, str]:
        """Return the version of each Delta or Iceberg table, under the spec's key for it."""
        listings = {"logs": self.logs[self.day]} | {f"logs.joins.{at}": own for at, own in enumerate(self.joins)}
        listings |= {f"logs.tables.{name}": own for name, own in self.tables[self.day].items()}
        return {key: own.snapshot.version for key, own in listings.items() if own.snapshot}

    def fingerprint(self, day: Period) -> str:
        listings = (self.logs[day], *self.tables[day].values(), *self.snapshots[day])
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
        # The day before is always read: it holds the last run's holdout, which is yet to be learnt.
        if spec.train.history is None and total > DEFAULT_HISTORY_BYTES and len(chosen) >= 2:
            break
        chosen.append(other)
    return chosen[::-1]


def joined_days(spec: Spec, join: Join, day: Period, periods: Collection[Period]) -> Collection[Period]:
    """List the days to find a snapshot for. A log that holds many days may have any since the first snapshot."""
    if spec.logs.by_day or DAY not in join.path:
        return periods
    first = min([day, *(period[:10] for period in days_on_disk(join))])
    # The day before the first has none, which tells the job that the table differs by day.
    return [shifted(first, -1), *(d for d in periods_between(first, day, hourly=False) if _in_reach(spec, day, d))]


def _earlier_days(spec: Spec, day: Period) -> list[Period]:
    if spec.logs.sql and not spec.logs.in_day_files:
        return [shifted(day, steps) for steps in range(1 - days_in(spec.train.history or DEFAULT_QUERY_HISTORY), 0)]
    return [other for other in days_on_disk(spec.logs) if other < day]


def _in_reach(spec: Spec, day: Period, other: Period) -> bool:
    history = spec.train.history
    return history is None or history == "all" or day_number(day) - day_number(other) < days_in(history) - 1e-6
