"""Infers when each row was shown: the days in the logs' paths, how their times are written, and their time zone."""

import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa

from freshrank.errors import InputError
from freshrank.logs.listing import Listing
from freshrank.logs.row_times import sampled_times
from freshrank.logs.source import Source, list_files
from freshrank.logs.times import COMPACT, DATES, HOUR_MICROS, PATTERNS, SPELT, needs_spark, parsed
from freshrank.spec.logs import DAY, HOUR, MONTH, SPREADSHEET, YEAR, Logs
from freshrank.storage.location import Remote, is_url, locate
from freshrank_jobs.extract.batches import rows_by_day
from freshrank_jobs.extract.expressions import TIMESTAMP, Expressions, Step

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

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
ENOUGH = 0.95
_EARLIEST_EPOCH = 8e8  # in 1995
_LONGEST_LOG = timedelta(days=3650).total_seconds()
# A zone for each offset. Where several zones have it at some time of the year, the first is taken.
_ZONES = (
    "America/New_York America/Los_Angeles America/Chicago America/Denver America/Sao_Paulo America/Halifax "
    "America/Anchorage Pacific/Honolulu Europe/Paris Europe/Athens Europe/London Europe/Moscow Asia/Shanghai "
    "Asia/Tokyo Asia/Kolkata Asia/Bangkok Asia/Dubai Asia/Karachi Asia/Dhaka Asia/Tehran Asia/Kathmandu "
    "Australia/Sydney Australia/Brisbane Australia/Adelaide Pacific/Auckland Pacific/Noumea Pacific/Fiji"
)
_ISO = re.compile(r"\d{4}-\d\d?-\d\d?([T ].*)?")
_NUMBER = re.compile(r"\d+(\.\d+)?([eE]\+?\d+)?")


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
    dated = list(filter(None, (_with_markers(file, fixed) for file in files)))
    if 2 * len(dated) <= len(files):
        return path
    if not all(HOUR in pattern for pattern in dated):
        dated = list(filter(None, (_with_markers(file, fixed, hours=False) for file in files)))
    return _covering(dated) or path


def _partition_steps(table: Listing, path: str) -> str:
    """Return the steps that pick a day of a table. Its files' names say nothing, since compaction changes them."""
    partitions = [entry.partition for entry in table.entries.values()]
    values = {key: {partition.get(key, "") for partition in partitions} for key in partitions[0]}
    days = [key for key, texts in values.items() if all(map(_PARTITION.fullmatch, texts)) and f"/{key}=" not in path]
    if not days and {"year", "month", "day"} <= values.keys() and "/year=" not in path:
        return f"/year={YEAR}/month={MONTH}/day={DAY}"
    return f"/{days[0]}={DAY}" if days else ""


def _with_markers(file: str, fixed: int, hours: bool = True) -> str | None:
    """Replace the day and the hour in a path with markers, and drop the components that follow them."""
    for date in filter(None, (pattern.search(file) for pattern in _IN_FOLDERS)):
        if date.end() > fixed:
            marked = date.expand(rf"\g<1>{YEAR}\g<2>{MONTH}\g<3>{DAY}")
            return file[: date.start()] + marked + file[date.end() :].partition("/")[0]
    # Of two dates in a name, the one with hyphens is likelier to be the rows' than the export's.
    if not (day := min(_DATE.finditer(file, fixed), key=lambda date: date["mark"] != "-", default=None)):
        return None
    start, rest = file[: day.start()] + DAY, file[day.end() :]
    hour = _HOUR_AFTER.match(rest) if hours else None
    if hour and ("=" in hour[0] or hour[0][0] == "T" or "/" in rest[hour.end() :]):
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


def time_format(texts: Sequence[str], column: str, file: str) -> str | None:
    """Infer the Spark datetime pattern of these times. Return None for ISO text and epochs, which need none."""
    texts = _thinned(list(dict.fromkeys(text.strip() for text in texts)))
    if not texts:
        raise InputError(f"The column {column!r} of {file} is empty. Name the one with each row's time in --time.")
    if _mostly([bool(_ISO.fullmatch(text)) for text in texts]):
        return None
    if _mostly([bool(_NUMBER.fullmatch(text)) for text in texts]):
        fitting = (p for p, code in COMPACT.items() if _mostly([len(t) == len(p) and _reads(t, code) for t in texts]))
        return next(fitting, SPREADSHEET if _mostly(list(map(_is_day_number, texts))) else None)
    patterns = [pattern for pattern, code in SPELT.items() if _mostly([_reads(text, code) for text in texts])]
    if len(patterns) == 1:
        return patterns[0]
    if patterns:
        raise InputError(
            f"In {file}, the column {column!r} has times such as {texts[0]!r}, with either the day or the month first. "
            f"Say which: {' or '.join(f'--time-format {pattern!r}' for pattern in patterns)}."
        )
    raise InputError(
        f"In {file}, the column {column!r} has values such as {texts[0]!r:.60}, in no form of time that is known. "
        "Give a Spark datetime pattern in --time-format, or another column in --time."
    )


def days_of(times: pa.Table, logs: Logs, start_spark: Callable[[], "SparkSession"]) -> Counter[str | None]:
    """Count the rows of each day. Spark is started only for a pattern that `time_format` would not have found."""
    if logs.time_format in PATTERNS:
        times = pa.table({TIMESTAMP: parsed(times[0].combine_chunks(), logs.time_format)})
    elif needs_spark(logs):
        expressions = Expressions.of(logs, [Step(TIMESTAMP, "the time", logs.time or "")], (), logs.path)
        (times,) = expressions.on_rows(times).evaluated([times], start_spark)
    return rows_by_day(times, logs)


def zone_of(logs: Logs) -> str:
    """Find a zone by whose clock the periods' files are cut. None helps where the times are logged without one."""
    source = Source(logs)
    periods = source.periods()[-3:]
    if not (periods and source.offset(periods[-1])):
        return logs.timezone
    micros = sampled_times(logs, {period: source.listing(period) for period in periods})

    def rows_outside(zone: str) -> int:
        offset = datetime.fromisoformat(periods[-1]).replace(tzinfo=ZoneInfo(zone)).utcoffset() or timedelta()
        hours = micros / HOUR_MICROS + offset / timedelta(hours=1)
        return int(np.sum((hours < 0) | (hours >= (1 if logs.hourly else 24))))

    zone = min(_ZONES.split(), key=rows_outside)
    return logs.timezone if Source(logs.model_copy(update={"timezone": zone})).offset(periods[-1]) else zone


def is_named_for_export(logs: Logs) -> bool:
    """Say whether the date in the newest file's own name is not that of most of its rows, in any zone."""
    source = Source(logs)
    listings = {period: source.listing(period) for period in source.periods()[-1:]}
    if not any(len(file.parts) <= len(locate(logs.path).parts) for at in listings.values() for file in at.entries):
        return False
    hours = sampled_times(logs, listings) / HOUR_MICROS
    return bool(np.sum((hours < -14) | (hours >= 36)) > len(hours) / 4)


def looks_like_time(name: str, texts: Sequence[str]) -> bool:
    """Say whether a column holds dates, or holds epochs and has a name that suggests a time."""
    texts = texts[:100]
    dated = [text.split(" ")[0] if re.match(r"\d+[-/.]\w+[-/.]\d", text) else "" for text in texts]
    is_date = {date: bool(date) and any(_reads(date, code) for code in DATES.values()) for date in set(dated)}
    are_dates = [bool(_ISO.fullmatch(text)) or is_date[date] for text, date in zip(texts, dated, strict=True)]
    if texts and _mostly(are_dates):
        return True
    named = re.search(r"time|date|epoch|hour|(^|[\W_])(ts|at|dt|day)$", name, re.IGNORECASE)
    return bool(named and texts) and _mostly([bool(_NUMBER.fullmatch(text)) and _is_recent(text) for text in texts])


def could_be_epochs(texts: Sequence[str]) -> bool:
    """Say whether the numbers could be epochs: all in the past, and closer together than random ids are."""
    texts = _thinned(texts)
    numbers = [float(text) for text in texts if _NUMBER.fullmatch(text)]
    if not numbers or len(numbers) < ENOUGH * len(texts):
        return False
    spans = ((min(numbers) / 1000**power, max(numbers) / 1000**power) for power in range(4))
    now = datetime.now(UTC).timestamp()
    return any(max(_EARLIEST_EPOCH, last - _LONGEST_LOG) < first and last < now + 86400 for first, last in spans)


def _thinned(texts: Sequence[str]) -> Sequence[str]:
    return texts[:: max(len(texts) // 300, 1)]


def _is_recent(number: str) -> bool:
    as_epoch = any(_EARLIEST_EPOCH < float(number) / 1000**power < 3e9 for power in range(4))
    compact = any(len(number) == len(pattern) and _reads(number, code) for pattern, code in COMPACT.items())
    return as_epoch or compact or _is_day_number(number)


def _is_day_number(number: str) -> bool:
    """Say whether a spreadsheet would show the number as a day from 2009 to 2036."""
    return 40_000 < float(number) < 50_000


def _reads(text: str, code: str) -> bool:
    try:
        return 1995 <= datetime.strptime(text, code).year <= (datetime.now(UTC) + timedelta(days=366)).year
    except ValueError:
        return False


def _mostly(truths: Sequence[bool]) -> bool:
    return sum(truths) >= ENOUGH * len(truths)
