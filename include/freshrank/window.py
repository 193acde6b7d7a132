"""The days that a run reads, each at one revision: what extraction hands to planning."""

import uuid
from collections.abc import Mapping
from dataclasses import dataclass, replace

from freshrank.errors import InputError
from freshrank.periods import Period, check_kind, day_number, shifted
from freshrank.records.manifest import MANIFEST, Manifest
from freshrank.sources import Listing, days_on_disk, list_day, list_files, list_tables, require_day
from freshrank.spec import Spec, days_in
from freshrank.storage import FORMAT, Document, digest
from freshrank.workspace import Workspace

DEFAULT_HISTORY_BYTES = 4 << 30
DEFAULT_QUERY_HISTORY = "7d"


class Window(Document):
    day: Period
    settings: str  # what `extraction_settings` gave
    revisions: dict[Period, str]
    sizes: dict[Period, float]  # bytes of logs, for each of `revisions`
    beyond_history: list[Period] = []
    bytes_read: int = 0  # of the logs, by the job that made this window
    undated: dict[str, int] = {}  # by reason, the rows of a log without {day} that cannot be put in any day

    def until(self, spec: Spec, day: Period) -> "Window":
        """The window that a run for an earlier day would have had."""
        days = history_days(spec, day, self.sizes)
        return Window(
            day=day,
            settings=self.settings,
            revisions={other: self.revisions[other] for other in days},
            sizes={other: self.sizes[other] for other in days},
            beyond_history=[other for other in (*self.beyond_history, *self.revisions) if other < days[0]],
        )

    def manifests(self, workspace: Workspace) -> list[Manifest]:
        """Oldest first."""
        return [Manifest.read(workspace.revision(*entry) / MANIFEST) for entry in sorted(self.revisions.items())]


@dataclass(frozen=True)
class Delivery:
    """The files that a run for `day` would read, as they are now."""

    day: Period
    logs: dict[Period, Listing]  # a log without {day} has one entry, under `day`
    tables: dict[Period, dict[str, Listing]]  # for each of `logs`, the query's other files
    joins: list[Listing]
    beyond_history: list[Period]
    window_name: str

    @classmethod
    def find(cls, spec: Spec, day: Period) -> "Delivery":
        logs = {day: require_day(spec.logs, check_kind(day, spec.logs.hourly))}
        earlier = _earlier_days(spec, day)
        in_reach = {other: list_day(spec.logs, other) for other in earlier if _in_reach(spec, day, other)}
        logs |= {other: listing for other, listing in in_reach.items() if listing.files or not spec.logs.path}
        logs = {other: logs[other] for other in history_days(spec, day, {d: logs[d].size for d in logs})}
        tables = {other: list_tables(spec.logs, other) for other in logs}
        joins = [list_files(join.path) for join in spec.logs.joins]
        for listing in (*joins, *(listing for own in tables.values() for listing in own.values())):
            if not listing.files:
                raise InputError(f"No data file is at {listing.path}. Check that path in the spec.")
        oldest = min(logs)
        found = cls(day, logs, tables, joins, [other for other in earlier if other < oldest], "")
        prints = [*map(found.fingerprint, logs), *(listing.fingerprint for listing in joins)]
        # Nothing tells whether a catalog's table has changed, so the query is always run.
        prints += [] if spec.logs.path else [uuid.uuid4().hex]
        return replace(found, window_name=f"{day}-{digest(extraction_settings(spec), spec.train.history, prints)}")

    @property
    def size(self) -> int:
        others = (listing for own in self.tables.values() for listing in own.values())
        return sum(listing.size for listing in (*self.logs.values(), *others, *self.joins))

    def fingerprint(self, day: Period) -> str:
        return digest([listing.fingerprint for listing in (self.logs[day], *self.tables[day].values())])

    def is_extracted(self, workspace: Workspace) -> bool:
        window = Window.read_if_present(workspace.window(self.window_name))
        return window is not None and all(workspace.revision(*entry).is_dir() for entry in window.revisions.items())


def extraction_settings(spec: Spec) -> str:
    """A digest of all in a spec that shapes records. Moving the logs does not."""
    paths = {"__all__": {"path"}}
    logs = spec.logs.model_dump(exclude={"path": True, "joins": paths, "tables": paths}, exclude_defaults=True)
    return digest(
        FORMAT,
        logs,
        list(spec.labels.items()),
        spec.group,
        spec.segments,
        spec.weight,
        spec.features.model_dump(exclude_defaults=True),
    )


def history_days(spec: Spec, day: Period, sizes: Mapping[Period, float]) -> list[Period]:
    """The days to read, oldest first, given each day's bytes of logs."""
    chosen: list[Period] = []
    total = 0.0
    for other in sorted((d for d in sizes if d <= day and _in_reach(spec, day, d)), reverse=True):
        total += sizes[other]
        # The day before is always read: it holds the last run's holdout, which is yet to be learnt.
        if spec.train.history is None and total > DEFAULT_HISTORY_BYTES and len(chosen) >= 2:
            break
        chosen.append(other)
    return chosen[::-1]


def _earlier_days(spec: Spec, day: Period) -> list[Period]:
    if spec.logs.sql and not spec.logs.in_day_files:
        return [shifted(day, steps) for steps in range(1 - days_in(spec.train.history or DEFAULT_QUERY_HISTORY), 0)]
    return [other for other in days_on_disk(spec.logs) if other < day]


def _in_reach(spec: Spec, day: Period, other: Period) -> bool:
    history = spec.train.history
    return history is None or history == "all" or day_number(day) - day_number(other) < days_in(history) - 1e-6
