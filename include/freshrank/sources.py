"""Finds the files behind a spec's paths, and tells when a day's logs have arrived."""

import glob
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path

from freshrank.errors import InputError
from freshrank.periods import Period, end_of, parse_period
from freshrank.remote import Location, Remote, is_url, locate
from freshrank.spec import DAY, HOUR, Logs, Table
from freshrank.storage import digest

QUIET_TIME = timedelta(minutes=5)
_FORMATS = {".parquet": "parquet", ".csv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl"}


@dataclass(frozen=True)
class Listing:
    """The data files under a path, at one moment."""

    path: str
    files: list[Location]
    size: int
    modified: float
    fingerprint: str


def list_files(path: str) -> Listing:
    """List a file, folder or glob. As in Spark, what starts with `.` or `_` is not data."""
    literal = locate(path)
    roots = [literal] if literal.exists() else [found for found in _matches(path) if _is_data(found.name)]
    stats = [
        (file, size, modified)
        for root in roots
        for file, size, modified in _files(root)
        if size and all(map(_is_data, file.parts[len(root.parts) :]))
    ]
    stats.sort(key=lambda stat: stat[0].parts)
    return Listing(
        path=path,
        files=[file for file, _, _ in stats],
        size=sum(size for _, size, _ in stats),
        modified=max((modified for _, _, modified in stats), default=0) / 1e9,
        fingerprint=digest(stats),
    )


def _matches(pattern: str) -> Sequence[Location]:
    return Remote.parse(pattern).matches() if is_url(pattern) else [Path(found) for found in glob.glob(pattern)]  # noqa: PTH207


def _files(root: Location) -> list[tuple[Location, int, int]]:
    """Each with its size, and when it was written in nanoseconds."""
    if isinstance(root, Remote):
        return [(file, entry.size, entry.modified_ns) for file, entry in root.files().items()]
    found: list[tuple[Location, int, int]] = []
    for file in filter(Path.is_file, (root, *root.rglob("*"))):
        with suppress(FileNotFoundError):  # A writer's temporary file.
            found.append((file, (stat := file.stat()).st_size, stat.st_mtime_ns))
    return found


def _is_data(name: str) -> bool:
    return not name.startswith((".", "_"))


def list_day(logs: Logs, day: Period) -> Listing:
    return list_files(_filled_in(logs.path, day))


def day_folder(logs: Logs, day: Period) -> Location:
    """The first file or folder on the path that is this period's alone."""
    return locate(_filled_in(_own_part(logs), day))


def _filled_in(path: str, day: Period) -> str:
    return path.replace(DAY, day[:10]).replace(HOUR, day[11:])


def _own_part(logs: Logs) -> str:
    last = max(logs.path.rfind(DAY), logs.path.rfind(HOUR))
    return logs.path[:last] + logs.path[last:].partition("/")[0]


def days_on_disk(logs: Logs) -> list[Period]:
    """The periods for which a path with {day} finds something."""
    template = _own_part(logs)
    regex = re.escape(template).replace(r"\*", "[^/]*?").replace(r"\?", ".")
    for name, digits in (("day", r"\d{4}-\d\d-\d\d"), ("hour", r"\d\d")):
        marker = re.escape(f"{{{name}}}")
        regex = regex.replace(marker, f"(?P<{name}>{digits})", 1).replace(marker, f"(?P={name})")
    periods = set()
    for pattern in {template, glob.escape(template)}:
        for found in _matches(pattern.replace(DAY, "????-??-??").replace(HOUR, "??")):
            if match := re.fullmatch(regex, str(found)):
                with suppress(InputError):
                    periods.add(parse_period(f"{match['day']}T{match['hour']}" if logs.hourly else match["day"]))
    return sorted(periods)


def require_day(logs: Logs, day: Period) -> Listing:
    listing = list_day(logs, day)
    if listing.files:
        return listing
    others = [other for other in days_on_disk(logs) if other != day] if logs.by_day else []
    remedy = f"The logs run from {others[0]} to {others[-1]}; pick one of those days" if others else "Check logs.path"
    raise InputError(f"There are no logs for {day}: no data file is at {listing.path}. {remedy}.")


def has_arrived(logs: Logs, day: Period, now: datetime) -> bool:
    """Whether the day's logs are complete, as far as their files can tell."""
    listing = list_day(logs, day)
    ended = end_of(day, logs.timezone)
    if not listing.files or now < ended:
        return False
    if not logs.by_day:
        return listing.modified >= ended.timestamp()
    # The markers of a folder that several days share say nothing about this one.
    own = {folder for file in listing.files for folder in file.parents if _is_own(folder, logs)}
    if any((folder / "_temporary").exists() for folder in own):
        return False
    return any((folder / "_SUCCESS").exists() for folder in own) or listing.modified <= (now - QUIET_TIME).timestamp()


def _is_own(folder: Location, logs: Logs) -> bool:
    parts = Path(logs.path).parts
    return len(folder.parts) > max(at for at, part in enumerate(parts) if DAY in part or HOUR in part)


def format_by_name(file: Location) -> str | None:
    return next((_FORMATS[suffix] for suffix in reversed(Path(file.name.lower()).suffixes) if suffix in _FORMATS), None)


def format_of(table: Table, listing: Listing) -> str:
    found = table.format or format_by_name(listing.files[0])
    if found is None:
        raise InputError(
            f"The name of {listing.files[0]} does not tell its format. Set `format`: parquet, csv or jsonl."
        )
    return found
