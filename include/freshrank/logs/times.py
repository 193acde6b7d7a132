"""Reads the time column as microseconds since 1970, and finds each time's day."""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from freshrank.errors import InputError
from freshrank.logs.arrays import mask
from freshrank.logs.values import as_numbers, as_text, may_have
from freshrank.spec.logs import SPREADSHEET, Logs

Micros = NDArray[np.int64]
# This stands for a value that is not a time.
NO_TIME = np.iinfo(np.int64).min
HOUR_MICROS, DAY_MICROS = 3_600_000_000, 86_400_000_000
_EARLIEST, _LATEST, _LATEST_EPOCH = (np.datetime64(year, "us").astype(np.int64) for year in ("1900", "3000", "2100"))
_SPREADSHEET_1970 = 25_569
_QUARTER_HOUR, _MICROSECOND = 900_000_000, timedelta(microseconds=1)
_ISO = (
    r"^(?P<year>\d{4})-(?P<month>\d\d?)(?:-(?P<day>\d\d?)(?:[ T](?:(?P<hour>\d\d?)(?::(?P<minute>\d\d?)"
    r"(?::(?P<second>\d\d?)(?:\.(?P<fraction>\d{0,6})\d*)?)?)?\s*(?P<zone>[-+A-Za-z].*)?)?)?)?$"
)
_SHORT_ZONES = {"Z": "UTC", "UT": "UTC", "PST": "America/Los_Angeles", "JST": "Asia/Tokyo"}


def needs_spark(logs: Logs) -> bool:
    """Say whether the times are written in a pattern, which only Spark can read."""
    return logs.time_format not in (None, SPREADSHEET)


def as_micros(values: pa.Array, logs: Logs) -> Micros:
    """Read timestamps, dates, ISO text, epochs or a spreadsheet's day numbers. Other values become NO_TIME."""
    kind, zone = values.type, ZoneInfo(logs.timezone)
    if pa.types.is_nested(kind) or kind == pa.bool_():
        raise InputError(f"The column {logs.time!r} holds {kind!s:.80}, not times. Correct logs.time.")
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        micros = _filled(values.cast(pa.timestamp("us", tz := getattr(kind, "tz", None)), safe=False))
        return micros if tz else _from_local(micros, zone)
    if logs.time_format == SPREADSHEET:
        days = as_numbers(values, logs.decimal)[0].to_numpy(zero_copy_only=False) - _SPREADSHEET_1970
        known = np.abs(days) < 1e6
        millis = np.round(np.where(known, days, 0) * 86_400_000).astype(np.int64)
        return _from_local(np.where(known, millis * 1000, NO_TIME), zone)
    if pa.types.is_signed_integer(kind) or pa.types.is_floating(kind):
        return _from_epochs(values)
    texts = as_text(values)
    if not may_have(texts, b"-/:. Xx"):
        with suppress(pa.ArrowInvalid):
            return _from_epochs(texts.cast(pa.int64()))
    texts = pc.utf8_trim_whitespace(texts)
    numeric = mask(pc.match_substring_regex(texts, r"^\d+(\.\d*)?([eE]\+?\d+)?$"))
    micros = np.empty(len(texts), np.int64)
    micros[numeric], micros[~numeric] = _from_epochs(texts.filter(numeric)), _from_iso(texts.filter(~numeric), zone)
    return micros


def local_times(micros: Micros, zone: str) -> Micros:
    """Return what the zone's clocks showed at each time, counted from their own 1970."""
    return _shifted(micros, ZoneInfo(zone), lambda time, tz: time.replace(tzinfo=UTC).astimezone(tz).utcoffset())


def day_numbers(micros: Micros, zone: str) -> Micros:
    """Return the local day of each time, in days since 1970, or NO_TIME."""
    local = local_times(micros, zone)
    return np.where(local == NO_TIME, NO_TIME, local // DAY_MICROS)


def look_like_dates(micros: Micros) -> NDArray[np.bool_]:
    """Find the times that are more likely a spreadsheet's day numbers or dates in digits than epochs in the 1970s."""
    if not (micros < 2100 * 10**11).any():
        return np.zeros(len(micros), np.bool_)
    seconds = micros // 1_000_000
    as_yymmddhh = (seconds > 10**7) & (seconds < 10**8) & (seconds // 10_000 % 100 <= 12) & (seconds % 100 < 24)
    as_yyyymmdd = (seconds // 10_000 >= 1995) & (seconds // 10_000 < 2100) & (seconds // 100 % 100 <= 12)
    with_minutes = (micros // 10**11 >= 1995) & (micros // 10**11 < 2100) & (micros // 10**9 % 100 <= 12)
    return np.asarray(((seconds > 35_000) & (seconds < 73_000)) | as_yymmddhh | as_yyyymmdd | with_minutes)


def _filled(values: pa.Array) -> Micros:
    return np.asarray(pc.fill_null(values.cast(pa.int64()), NO_TIME))


def _from_epochs(values: pa.Array) -> Micros:
    """Seconds, milliseconds, microseconds and nanoseconds cannot be confused for any time from 1973 to 2100."""
    if pa.types.is_integer(values.type) and len(values) and not values.null_count:
        epochs = values.cast(pa.int64()).to_numpy()
        for unit in (1_000_000, 1000, 1):
            if epochs.min() >= 10**14 // unit and epochs.max() < _LATEST_EPOCH // unit:
                return np.asarray(epochs * unit)
    numbers = values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    scale = np.select([numbers < 1e11, numbers < 1e14, numbers < 1e17], [1e6, 1e3, 1.0], 1e-3)
    known = (numbers >= 0) & (numbers * scale < _LATEST_EPOCH)
    micros = np.round(np.where(known, numbers * scale, 0)).astype(np.int64)
    if (nanos := known & (scale < 1)).any():
        with suppress(pa.ArrowInvalid):  # A double has too few digits for nanoseconds.
            micros[nanos] = values.filter(nanos).cast(pa.int64()).to_numpy() // 1000
    return np.where(known, micros, NO_TIME)


def _from_iso(texts: pa.Array, zone: tzinfo) -> Micros:
    for tz in (None, "UTC"):
        with suppress(pa.ArrowInvalid):
            texts.slice(0, 10).cast(kind := pa.timestamp("us", tz))  # Arrow is slow to fail on every row.
            return _filled(texts.cast(kind)) if tz else _from_local(_filled(texts.cast(kind)), zone)
    fields = pc.extract_regex(texts, _ISO)

    def number(name: str, width: int = 1) -> Micros:
        return np.asarray(pc.utf8_rpad(pc.fill_null(pc.struct_field(fields, name), ""), width, "0").cast(pa.int64()))

    month, day, hour, minute, second = map(number, ("month", "day", "hour", "minute", "second"))
    first = ((number("year") - 1970) * 12 + month - 1).astype("datetime64[M]")
    date = first.astype("datetime64[D]") + np.maximum(day, 1) - 1
    known = (month >= 1) & (month <= 12) & (date.astype("datetime64[M]") == first) & (hour < 24) & (minute < 60)
    local = ((date.astype(np.int64) * 24 + hour) * 3600 + minute * 60 + second) * 1_000_000 + number("fraction", 6)
    micros, zones = np.full(len(texts), NO_TIME), pc.fill_null(pc.struct_field(fields, "zone"), "")
    for name in zones.unique().to_pylist():
        if named := _zone(name.strip()) if name else zone:
            rows = known & (second < 60) & mask(pc.equal(zones, name))
            micros[rows] = _from_local(local[rows], named)
    return micros


def _zone(name: str) -> tzinfo | None:
    with suppress(KeyError, ValueError, OSError):
        if offset := re.fullmatch(r"(?:UTC?|GMT)?([-+])(\d\d?)(?::?(\d\d))?(?::00)?", name):
            return timezone(int(f"{offset[1]}1") * timedelta(hours=int(offset[2]), minutes=int(offset[3] or 0)))
        return ZoneInfo(_SHORT_ZONES.get(name, name))
    return None


def _from_local(micros: Micros, zone: tzinfo) -> Micros:
    """Of a time that occurs twice as clocks go back, the first is taken."""
    return _shifted(micros, zone, lambda time, tz: -(time.replace(tzinfo=tz).utcoffset() or timedelta()))


def _shifted(micros: Micros, zone: tzinfo, offset_at: Callable[[datetime, tzinfo], timedelta | None]) -> Micros:
    """Add an offset to each time. Zones change theirs only on a quarter of an hour, so few are looked up."""
    known = (micros >= _EARLIEST) & (micros < _LATEST)
    if zone.utcoffset(None) == timedelta():
        return micros if known.all() else np.where(known, micros, NO_TIME)
    quarters = pc.dictionary_encode(np.where(known, micros, 0) // _QUARTER_HOUR)
    times = (datetime(1970, 1, 1) + timedelta(minutes=15 * quarter) for quarter in quarters.dictionary.to_pylist())
    offsets = np.array([(offset_at(time, zone) or timedelta()) // _MICROSECOND for time in times], np.int64)
    return np.where(known, np.where(known, micros, 0) + offsets[quarters.indices.to_numpy()], NO_TIME)


# The usual Spark datetime patterns, each with its code for strptime, so that they can be tried without Spark.
COMPACT = {
    "yyyyMMddHHmmss": "%Y%m%d%H%M%S",
    "yyyyMMddHHmm": "%Y%m%d%H%M",
    "yyyyMMddHH": "%Y%m%d%H",
    "yyyyMMdd": "%Y%m%d",
    "yyMMddHH": "%y%m%d%H",
}
DATES = {
    pattern.replace("/", mark): code.replace("/", mark)
    for mark in "/.-"
    for pattern, code in {
        "d/M/yyyy": "%d/%m/%Y",
        "M/d/yyyy": "%m/%d/%Y",
        "yyyy/M/d": "%Y/%m/%d",
        "d/M/yy": "%d/%m/%y",
        "M/d/yy": "%m/%d/%y",
    }.items()
} | {"d MMM yyyy": "%d %b %Y", "MMM d, yyyy": "%b %d, %Y", "d-MMM-yyyy": "%d-%b-%Y"}
_CLOCKS = {"": "", " H:mm": " %H:%M", " H:mm:ss": " %H:%M:%S", " h:mm a": " %I:%M %p", " h:mm:ss a": " %I:%M:%S %p"}
SPELT = {date + clock: a + b for date, a in DATES.items() for clock, b in _CLOCKS.items()}
SPELT["dd/MMM/yyyy:HH:mm:ss Z"] = "%d/%b/%Y:%H:%M:%S %z"
PATTERNS = COMPACT | SPELT


def parsed(values: pa.Array, pattern: str) -> pa.Array:
    """Read times that are written in one of PATTERNS. Other values become null."""
    return pc.strptime(pc.utf8_trim_whitespace(as_text(values)), PATTERNS[pattern], "s", error_is_null=True)
