"""Finds the files behind a spec's paths, and tells when a day's logs have arrived."""

import glob
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from functools import cache
from itertools import takewhile
from pathlib import Path

from freshrank.errors import InputError
from freshrank.logs.lakehouse import find_table, is_metadata, refuse_hudi
from freshrank.logs.listing import files_under, matches
from freshrank.logs.snapshots import Snapshot
from freshrank.periods import Period, end_of, parse_period, periods_between, start_of
from freshrank.spec.logs import DAY, HOUR, Join, Logs
from freshrank.storage.documents import digest
from freshrank.storage.location import Location, locate

QUIET_TIME = timedelta(minutes=5)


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
    return list_files(_filled_in(logs.path, day)) if logs.path else list_files()


def list_tables(logs: Logs, day: Period) -> dict[str, Listing]:
    """List the query's other files, for the period and for the time after it in which its labels may arrive."""
    return {
        name: list_files(*dict.fromkeys(_filled_in(table.path, each) for each in _span(logs, table.path, day)))
        for name, table in logs.tables.items()
    }


def _span(logs: Logs, path: str, day: Period) -> list[Period]:
    last = labels_until(logs, day) - timedelta(microseconds=1)
    length = 13 if HOUR in path else 10
    return periods_between(day[:length], last.isoformat()[:length], hourly=HOUR in path)


def labels_until(logs: Logs, day: Period) -> datetime:
    end = end_of(day, logs.timezone)
    return (end.astimezone(UTC) + logs.delay).astimezone(end.tzinfo)


def day_folder(logs: Logs, day: Period) -> Location:
    """Return the topmost file or folder on the logs' path that belongs to this period alone."""
    return locate(_filled_in(_own_part(logs.path), day))


def _filled_in(path: str, day: Period) -> str:
    return path.replace(DAY, day[:10]).replace(HOUR, day[11:])


def _own_part(path: str) -> str:
    last = max(path.rfind(DAY), path.rfind(HOUR))
    return path[:last] + path[last:].partition("/")[0]


def days_on_disk(logs: Logs | Join) -> list[Period]:
    """List the periods for which the path matches something."""
    if DAY not in logs.path:
        return []
    template = _own_part(logs.path)
    regex = re.escape(template).replace(r"\*", "[^/]*?").replace(r"\?", ".")
    for name, digits in (("day", r"\d{4}-\d\d-\d\d"), ("hour", r"\d\d?")):
        marker = re.escape(f"{{{name}}}")
        regex = regex.replace(marker, f"(?P<{name}>{digits})", 1).replace(marker, f"(?P={name})")
    periods = set()
    for match in filter(None, (re.fullmatch(regex, path) for path in _dated_paths(template))):
        with suppress(InputError):
            periods.add(parse_period(f"{match['day']}T{match['hour']:0>2}" if HOUR in template else match["day"]))
    return sorted(periods)


def _dated_paths(template: str) -> Iterable[str]:
    if (found := find_table(template)) and "{" not in "".join(locate(template).parts[: found[1]]):
        # A table's folders may be named in any way, and may be left from partitions that it no longer has.
        root, *steps = template.rsplit("/", len(locate(template).parts) - found[1])
        partitions = {tuple(entry.partition.items()) for entry in found[0].matching(_starred(steps), template).values()}
        keys = [step.partition("=")[:2] for step in steps]
        return ("/".join([root, *(key + is_ + dict(own).get(key, "") for key, is_ in keys)]) for own in partitions)
    patterns = {each.replace(DAY, "????-??-??").replace(HOUR, "??") for each in (template, glob.escape(template))}
    return (str(path) for pattern in patterns for path in matches(pattern))


def _starred(steps: list[str]) -> list[str]:
    return [step.replace(DAY, "*").replace(HOUR, "*") for step in steps]


def list_snapshots(join: Join, days: Iterable[Period]) -> dict[Period, Listing]:
    """Map each of these days to the newest files of a joined table that are not after it."""
    if DAY not in join.path:
        return dict.fromkeys(days, list_files(join.path))
    listed, dates = cache(lambda date: list_files(_filled_in(join.path, date))), days_on_disk(join)[::-1]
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


def has_arrived(logs: Logs, day: Period, now: datetime) -> bool:
    """Say whether the day's logs and late labels are complete, as far as their files can tell."""
    until = labels_until(logs, day)
    if now < until:
        return False
    for path in (table.path for table in logs.tables.values() if DAY in table.path):
        last = _span(logs, path, day)[-1]
        under_way = end_of(last, logs.timezone) > until
        caught_up = under_way and list_files(_filled_in(path, last)).modified >= until.timestamp()
        if not (caught_up or (now >= end_of(last, logs.timezone) and _is_complete(path, last, now))):
            return False
    if logs.in_day_files:
        return _is_complete(logs.path, day, now)
    return not logs.path or list_day(logs, day).modified >= until.timestamp()


def _is_complete(path: str, day: Period, now: datetime) -> bool:
    listing, depth = list_files(_filled_in(path, day)), len(Path(_own_part(path)).parts)
    # The markers of a folder that several days share say nothing about this one.
    own = {folder for file in listing.files for folder in file.parents if len(folder.parts) >= depth}
    if not listing.files or any((folder / "_temporary").exists() for folder in own):
        return False
    return any((folder / "_SUCCESS").exists() for folder in own) or listing.modified <= (now - QUIET_TIME).timestamp()
