"""Finds the files behind a spec's paths."""

import glob
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from functools import cache
from itertools import takewhile
from typing import cast

from freshrank.errors import InputError
from freshrank.logs.lakehouse import find_table, is_metadata, refuse_hudi
from freshrank.logs.listing import files_under, matches
from freshrank.logs.snapshots import Snapshot
from freshrank.periods import Period, end_of, parse_period, periods_between, start_of
from freshrank.spec.logs import DAY, HOUR, Join, Logs, Table
from freshrank.storage.documents import digest
from freshrank.storage.location import Location, locate

# Files that nobody has written to for this long are taken to be whole.
QUIET_TIME = timedelta(minutes=5)
# In a path that has these, {day} is the day of the month.
YEAR, MONTH = "{year}", "{month}"
_MARKER = re.compile(r"\{(year|month|day|hour)\}")


@dataclass(frozen=True)
class Listing:
    """The data files under a path, at one moment."""

    path: str
    sizes: dict[Location, int]
    modified: float
    stamps: dict[Location, object]  # what changes when a file's rows do
    depth: int = 0  # how many steps of a file's path are the listing's own
    snapshot: Snapshot | None = None  # if the files are a table's

    @property
    def fingerprint(self) -> str:
        stats = [(file, size, self.stamps[file]) for file, size in self.sizes.items()]
        return digest(stats, str(self.snapshot.names)) if self.snapshot else digest(stats)

    def only(self, files: Iterable[Location]) -> "Listing":
        sizes = {file: self.sizes[file] for file in files}
        snapshot = self.snapshot and replace(self.snapshot, files={file: self.snapshot.files[file] for file in sizes})
        return replace(self, sizes=sizes, stamps={file: self.stamps[file] for file in sizes}, snapshot=snapshot)

    def written(self, file: Location) -> float:
        """Return the Unix time at which the file was last written, or added to its table."""
        return (self.snapshot.files[file].modified_ns if self.snapshot else cast("int", self.stamps[file])) / 1e9

    @property
    def files(self) -> list[Location]:
        return list(self.sizes)

    @property
    def size(self) -> int:
        return sum(self.sizes.values())


def list_files(*paths: str) -> Listing:
    """List files, folders, globs or a table. As in Spark, what starts with `.` or `_` is not data."""
    if paths and (found := find_table(paths[0])):
        snapshot, depth = found
        entries = {f: e for path in paths for f, e in snapshot.matching(list(locate(path).parts[depth:]), path).items()}
        entries = dict(sorted(entries.items(), key=lambda pair: pair[0].parts))
        stamps = {f: e.deleted is not None and digest(e.deleted.to_pylist()) for f, e in entries.items()}
        modified = max((entry.modified_ns for entry in entries.values()), default=0)
        return Listing(paths[0], {f: e.size for f, e in entries.items()}, modified / 1e9, dict(stamps), depth, snapshot)
    stats = []
    for root in (root for path in paths for root in _roots(path)):
        for file, size, modified in files_under(root):
            refuse_hudi(file)
            if is_metadata(file):
                raise InputError(f"{paths[0]} takes in a table's metadata, {file}. Give the folder of one table.")
            if size and all(map(_is_data, file.parts[len(root.parts) :])):
                stats.append((file, size, modified))
    stats.sort(key=lambda stat: stat[0].parts)
    return Listing(
        path=paths[0] if paths else "the query",
        sizes={file: size for file, size, _ in stats},
        modified=max((modified for _, _, modified in stats), default=0) / 1e9,
        stamps={file: modified for file, _, modified in stats},
        depth=len(list(takewhile(lambda step: not glob.has_magic(step), locate(paths[0]).parts))) if paths else 0,
    )


def _roots(path: str) -> Sequence[Location]:
    literal = locate(path)
    return [literal] if literal.exists() else [found for found in matches(path) if _is_data(found.name)]


def _is_data(name: str) -> bool:
    return not name.startswith((".", "_"))


def list_day(logs: Logs, day: Period) -> Listing:
    return list_periods(logs.path, [day]) if logs.path else list_files()


def list_periods(path: str, periods: Iterable[Period]) -> Listing:
    """List the files of these periods. A folder such as `month=01` may also be spelt `month=1`, as Spark spells it."""
    spellings = (_filled_in(path, period, padded) for period in periods for padded in (True, False))
    return list_files(*dict.fromkeys(spellings))


def list_tables(logs: Logs, day: Period) -> dict[str, Listing]:
    """List the query's other files, for the period and for the time after it in which its labels may arrive."""
    return {name: list_periods(table.path, label_span(logs, table.path, day)) for name, table in logs.tables.items()}


def label_span(logs: Logs, path: str, day: Period) -> list[Period]:
    """List the periods of a path from the start of `day` to the last moment at which its labels may arrive."""
    last = labels_until(logs, day) - timedelta(microseconds=1)
    length = 13 if HOUR in path else 10
    return periods_between(day[:length], last.isoformat()[:length], hourly=HOUR in path)


def labels_until(logs: Logs, day: Period) -> datetime:
    end = end_of(day, logs.timezone)
    return (end.astimezone(UTC) + logs.delay).astimezone(end.tzinfo)


def day_folder(logs: Logs, day: Period) -> Location:
    """Return the topmost file or folder on the logs' path that belongs to this period alone."""
    padded, bare = (locate(_filled_in(own_part(logs.path), day, padded)) for padded in (True, False))
    return bare if bare != padded and bare.exists() else padded


def _filled_in(path: str, day: Period, padded: bool = True) -> str:
    values = {"year": day[:4], "month": day[5:7], "day": day[8:10] if MONTH in path else day[:10], "hour": day[11:]}

    def value(marker: re.Match[str]) -> str:
        is_whole_name = path[: marker.start()].endswith(("/", "=")) and path[marker.end() :][:1] in ("", "/")
        return values[marker[1]].removeprefix("0" * (is_whole_name and not padded))

    return _MARKER.sub(value, path)


def own_part(path: str) -> str:
    """Cut a path after the last step that names the period."""
    last = max((marker.start() for marker in _MARKER.finditer(path)), default=-1)
    return path[:last] + path[last:].partition("/")[0]


def days_on_disk(logs: Table) -> list[Period]:
    """List the periods for which the path matches something."""
    if DAY not in logs.path:
        return []
    if (YEAR in logs.path) != (MONTH in logs.path):
        raise InputError(f"{logs.path} has only one of {YEAR} and {MONTH}. Use both, or a {DAY} that is a whole date.")
    template = own_part(logs.path)
    regex = re.escape(template).replace(r"\*", "[^/]*?").replace(r"\?", ".")
    date = r"\d\d?" if MONTH in template else r"\d{4}-\d\d-\d\d"
    for name, digits in {"year": r"\d{4}", "month": r"\d\d?", "day": date, "hour": r"\d\d?"}.items():
        marker = re.escape(f"{{{name}}}")
        regex = regex.replace(marker, f"(?P<{name}>{digits})", 1).replace(marker, f"(?P={name})")
    periods = set()
    for match in filter(None, (re.fullmatch(regex, path) for path in _dated_paths(template))):
        day = f"{match['year']}-{match['month']:0>2}-{match['day']:0>2}" if MONTH in template else match["day"]
        with suppress(InputError):
            periods.add(parse_period(f"{day}T{match['hour']:0>2}" if HOUR in template else day))
    return sorted(periods)


def _dated_paths(template: str) -> Iterable[str]:
    if (found := find_table(template)) and "{" not in "".join(locate(template).parts[: found[1]]):
        # A table's folders may be named in any way, and may be left from partitions that it no longer has.
        root, *steps = template.rsplit("/", len(locate(template).parts) - found[1])
        partitions = {tuple(entry.partition.items()) for entry in found[0].matching(_starred(steps), template).values()}
        keys = [step.partition("=")[:2] for step in steps]
        return ("/".join([root, *(key + is_ + dict(own).get(key, "") for key, is_ in keys)]) for own in partitions)
    patterns = {_MARKER.sub("?*", each) for each in (template, glob.escape(template))}
    return (str(path) for pattern in patterns for path in matches(pattern))


def _starred(steps: list[str]) -> list[str]:
    return [_MARKER.sub("*", step) for step in steps]


def list_snapshots(join: Join, days: Iterable[Period]) -> dict[Period, Listing]:
    """Map each of these days to the newest files of a joined table that are not after it."""
    if DAY not in join.path:
        return dict.fromkeys(days, list_files(join.path))
    listed, dates = cache(lambda date: list_periods(join.path, [date])), days_on_disk(join)[::-1]
    found = {}
    for day in days:
        earlier = (listed(date) for date in dates if date <= (day if len(day) > 10 else f"{day}T00"))
        found[day] = next((listing for listing in earlier if listing.files), Listing(join.path, {}, 0, {}))
    return found


def has_begun(logs: Logs, day: Period) -> bool:
    return start_of(day, logs.timezone) <= datetime.now(UTC)


def require_begun(logs: Logs, day: Period) -> None:
    """Refuse a day in the future. Once its model was live, every real day would be older and could not replace it."""
    if not has_begun(logs, day):
        raise InputError(f"{day} has not begun yet in {logs.timezone}. Check the date, and the name of its logs.")


def require_day(logs: Logs, day: Period) -> Listing:
    require_begun(logs, day)
    if logs.label_delay and datetime.now(UTC) < (until := labels_until(logs, day)):
        raise InputError(
            f"Labels for {day} may come until {until:%Y-%m-%d %H:%M}. Run it then, or pick an earlier day."
        )
    listing = list_day(logs, day)
    if listing.files or not logs.path:
        return listing
    others = [other for other in days_on_disk(logs) if other != day]
    remedy = f"The logs run from {others[0]} to {others[-1]}; pick one of those days" if others else "Check logs.path"
    raise InputError(f"There are no logs for {day}: no data file is at {listing.path}. {remedy}.")
