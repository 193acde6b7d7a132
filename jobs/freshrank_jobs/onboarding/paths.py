"""Finds the days in the names of log files and their folders."""

import os
import re
from pathlib import Path

from freshrank.errors import InputError
from freshrank.logs.listing import Listing
from freshrank.logs.source import list_files
from freshrank.spec.logs import DAY, HOUR, MONTH, YEAR
from freshrank.storage.location import Remote, is_url

_DAY_SPELT = r"(?<!\d)(?:19|20)\d\d(?P<mark>[-_./]?)(?:0[1-9]|1[0-2])(?P=mark)(?:0[1-9]|[12]\d|3[01])"
# A date in any spelling that {day} stands for. Digits alone may go on with the hour, and are no part of a hex id.
_DATE = re.compile(rf"{_DAY_SPELT}(?:(?<=\d{{8}})(?:[01]\d|2[0-3]))?(?!\d)(?![a-f][0-9a-f])")
_PARTITION = re.compile(rf"{_DAY_SPELT}(?:[-_T]?(?:[01]\d|2[0-3]))?")
_YEAR, _MONTH, _DAY = r"(?:19|20)\d\d", r"0?[1-9]|1[0-2]", r"0?[1-9]|[12]\d|3[01]"
# A date that is spelt in folders, as in year=2026/month=1/day=3, 2026/01/03 or dt=20260103.
_IN_FOLDERS = (
    re.compile(rf"(/(?:\w+=)?){_YEAR}(/(?:\w+=)?)(?:{_MONTH})(/(?:\w+=)?)(?:{_DAY})(?=/|\.[a-z])"),
    re.compile(rf"(/(?:\w+=)?){_YEAR}()(?=\d{{4}}\D)(?:0[1-9]|1[0-2])()(?:{_DAY})(?=/|\.[a-z])"),
)
_HOUR_AFTER = re.compile(r"(?:/(?:h|hr|hour)=|[/T_-])([01]\d|2[0-3])(?=[/.]|$)", re.IGNORECASE)


def absolute(path: str) -> str:
    try:
        return str(Remote.parse(path)) if is_url(path) else os.path.normpath(Path(path).expanduser().absolute())
    except ValueError as error:
        raise InputError(f"That URL cannot be read; {error}.") from None


def path_pattern(path: str) -> str:
    """Return the absolute path, with {day} and {hour} where the names of the files below it hold them."""
    path = absolute(path)
    if DAY in path:
        return path
    listing = list_files(path)
    files = [str(file) for file in listing.files]
    if not files:
        raise InputError(f"No data file is at {path}. Give a file, a folder or a glob of logs.{listing.remark}")
    if listing.table:
        return path if path.endswith((".json", ".gz")) else path + _partition_steps(listing, path)
    fixed = len(re.split(r"[*?\[]", path)[0]) if not files[0].startswith(path) else len(path)
    dated = [found for file in files if (found := _with_markers(file, fixed))]
    if 2 * len(dated) <= len(files):
        return path
    if not all(HOUR in each for each in dated):
        dated = [_with_markers(file, fixed, hours=False) or "" for file in files]
    return _covering([each for each in dated if each]) or path


def _partition_steps(table: Listing, path: str) -> str:
    """Return the steps that pick a day of a table. Its files' names say nothing, since compaction changes them."""
    partitions = [entry.partition for entry in table.entries.values()]
    values = {key: {partition.get(key, "") for partition in partitions} for key in partitions[0]}
    days = [key for key, own in values.items() if all(map(_PARTITION.fullmatch, own)) and f"/{key}=" not in path]
    if not days and {"year", "month", "day"} <= values.keys() and "/year=" not in path:
        return f"/year={YEAR}/month={MONTH}/day={DAY}"
    return f"/{days[0]}={DAY}" if days else ""


def _with_markers(file: str, fixed: int, hours: bool = True) -> str | None:
    """Replace the day and the hour in a path with markers, and drop the components that follow them."""
    for found in filter(None, (pattern.search(file) for pattern in _IN_FOLDERS)):
        if found.end() > fixed:
            marked = found.expand(rf"\g<1>{YEAR}\g<2>{MONTH}\g<3>{DAY}")
            return file[: found.start()] + marked + file[found.end() :].partition("/")[0]
    # Of two dates in a name, the one with hyphens is likelier to be the rows' than the export's.
    if not (day := min(_DATE.finditer(file, fixed), key=lambda date: date["mark"] != "-", default=None)):
        return None
    start, rest = file[: day.start()] + DAY, file[day.end() :]
    if (
        hours
        and (hour := _HOUR_AFTER.match(rest))
        and ("=" in hour[0] or hour[0][0] == "T" or "/" in rest[hour.end() :])
    ):
        start, rest = start + rest[: hour.start(1)] + HOUR, rest[hour.end() :]
    return start + rest.partition("/")[0]


def _covering(paths: list[str]) -> str | None:
    """Return one pattern that matches all the paths, with a star where they differ, if there is one."""
    split = [re.split(r"(/|\{\w+\})", path) for path in set(paths)]
    if len(set(map(len, split))) > 1:
        return None
    pattern = "".join(map(_starred, zip(*split, strict=True)))
    return pattern if DAY in pattern else None


def _starred(names: tuple[str, ...]) -> str:
    start = os.path.commonprefix(names)  # noqa: RUF071
    return start if len(set(names)) == 1 else start.rstrip("0123456789") + "*"
