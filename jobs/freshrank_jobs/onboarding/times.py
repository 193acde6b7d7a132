"""Tells how times are written, from a sample of them."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa

from freshrank.errors import InputError
from freshrank.logs.row_times import HOUR_MICROS, sampled_times
from freshrank.logs.source import Source
from freshrank.logs.times import COMPACT, DATES, PATTERNS, SPELT, needs_spark, parsed
from freshrank.spec.logs import SPREADSHEET, Logs
from freshrank.storage.location import locate
from freshrank_jobs.extract.batches import rows_by_day
from freshrank_jobs.extract.expressions import TIMESTAMP, Expressions, Step

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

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
    found = [pattern for pattern, code in SPELT.items() if _mostly([_reads(text, code) for text in texts])]
    if len(found) == 1:
        return found[0]
    if found:
        raise InputError(
            f"In {file}, the column {column!r} has times such as {texts[0]!r}, with either the day or the month first. "
            f"Say which: {' or '.join(f'--time-format {pattern!r}' for pattern in found)}."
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
    if texts and _mostly(
        [bool(_ISO.fullmatch(text)) or is_date[date] for text, date in zip(texts, dated, strict=True)]
    ):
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
