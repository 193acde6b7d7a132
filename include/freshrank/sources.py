"""Finds the files behind a spec's paths, and tells when a day's logs have arrived."""

import glob
import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from pathlib import Path

from freshrank.days import end_of
from freshrank.errors import InputError
from freshrank.spec import DAY, Logs, Table
from freshrank.storage import digest

QUIET_TIME = timedelta(minutes=5)
_FORMATS = {".parquet": "parquet", ".csv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl"}


@dataclass(frozen=True)
class Listing:
    """The data files under a path, at one moment."""

    path: str
    files: list[Path]
    size: int
    modified: float
    fingerprint: str


def list_files(path: str) -> Listing:
    """List a file, folder or glob. As in Spark, what starts with `.` or `_` is not data."""
    literal = Path(path)
    roots = [literal] if literal.exists() else [Path(p) for p in glob.glob(path) if _is_data(Path(p).name)]  # noqa: PTH207
    files = [root for root in roots if root.is_file()]
    for root in roots:
        files += [p for p in root.rglob("*") if p.is_file() and all(map(_is_data, p.relative_to(root).parts))]
    stats = {file: stat for file in sorted(files) if (stat := file.stat()).st_size}
    return Listing(
        path=path,
        files=list(stats),
        size=sum(stat.st_size for stat in stats.values()),
        modified=max((stat.st_mtime for stat in stats.values()), default=0),
        fingerprint=digest([(file, stat.st_size, stat.st_mtime_ns) for file, stat in stats.items()]),
    )


def _is_data(name: str) -> bool:
    return not name.startswith((".", "_"))


def list_day(logs: Logs, day: date) -> Listing:
    return list_files(logs.path.replace(DAY, day.isoformat()))


def days_on_disk(logs: Logs) -> list[date]:
    """The days for which a path with {day} finds something."""
    before, _, after = logs.path.partition(DAY)
    pattern = before + "[0-9][0-9][0-9][0-9]-[0-9][0-9]-[0-9][0-9]" + after.partition("/")[0].replace(DAY, "*")
    prefix = re.compile(re.escape(before).replace(r"\*", "[^/]*?").replace(r"\?", ".") + r"(\d{4}-\d\d-\d\d)")
    days = set()
    for found in {*glob.glob(pattern), *glob.glob(glob.escape(before) + pattern[len(before) :])}:  # noqa: PTH207
        if match := prefix.match(found):
            with suppress(ValueError):
                days.add(date.fromisoformat(match[1]))
    return sorted(days)


def require_day(logs: Logs, day: date) -> Listing:
    listing = list_day(logs, day)
    if listing.files:
        return listing
    others = [other for other in days_on_disk(logs) if other != day] if logs.by_day else []
    remedy = f"The logs run from {others[0]} to {others[-1]}; pick one of those days" if others else "Check logs.path"
    raise InputError(f"There are no logs for {day}: no data file is at {listing.path}. {remedy}.")


def has_arrived(logs: Logs, day: date, now: datetime) -> bool:
    """Whether the day's logs are complete, as far as their files can tell."""
    listing = list_day(logs, day)
    ended = end_of(day, logs.timezone)
    if not listing.files or now < ended:
        return False
    if not logs.by_day:
        return listing.modified >= ended.timestamp()
    folder = Path(listing.path)
    if (folder / "_temporary").exists():
        return False
    return (folder / "_SUCCESS").exists() or listing.modified <= (now - QUIET_TIME).timestamp()


def format_by_name(file: Path) -> str | None:
    return next((_FORMATS[suffix] for suffix in map(str.lower, reversed(file.suffixes)) if suffix in _FORMATS), None)


def format_of(table: Table, listing: Listing) -> str:
    found = table.format or format_by_name(listing.files[0])
    if found is None:
        raise InputError(
            f"The name of {listing.files[0]} does not tell its format. Set `format`: parquet, csv or jsonl."
        )
    return found
