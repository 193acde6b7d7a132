"""Turns a Python value into what a model takes: an id's text, a list's text, a number, or the time of a request.

The client and the MLflow model both use this file, and so does the logs' reader for all that it does not leave to
Arrow. It imports only the standard library, and recognises the values of NumPy, pandas and Arrow by their methods.

`logged` is the type in which the logs store a column, as an export's description names it. A value often loses its
type on the way, as the 32-bit 6.1 does when it becomes 6.099999904632568, and `logged` gives it back its text.
"""

import ast
import json
import math
import re
import struct
import uuid
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import date, datetime, time, timedelta, timezone
from decimal import Context, Decimal
from functools import lru_cache
from typing import Any
from zoneinfo import ZoneInfo

# A float of so many bits holds every whole number up to this.
EXACT = {64: 2**53, 32: 2**24, 16: 2**11}
_EPOCH = datetime.fromtimestamp(0, timezone.utc)  # noqa: UP017 The client runs on Python 3.10.
_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_NOTHING = ("", "None", "null", "NULL", "nan", "NaN")


def id_text(value: Any, logged: str = "", zone: str = "UTC") -> str:
    """Return the text that the logs' reader gives this id, which is empty if it is missing. `zone` is the logs'."""
    if not logged and type(value) in (str, int):
        return str(value)
    return (_remembered_text if type(value) in (str, int, float, bool) else _text)(value, logged, zone)


def _text(value: Any, logged: str, zone: str) -> str:
    kind, _, detail = logged.partition(" ")
    is_single = kind == "float32" or type(value).__name__ in ("float32", "float16", "FloatScalar")
    value = _as_logged(_plain(value, logged), kind, detail)
    if value is None:
        return ""
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int):
        return str(value).lower() if isinstance(value, bool) else str(int(value))
    if isinstance(value, float):
        return _float_text(value, 32 if is_single else 64)
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return value.hex()
    if isinstance(value, Decimal):
        return str(int(value) if value == value.to_integral_value() else value)
    if isinstance(value, datetime):
        zone = detail if kind == "timestamp" and detail else zone
        local = value.astimezone(ZoneInfo(zone)) if value.tzinfo else value
        return local.replace(tzinfo=None).isoformat(" ", "microseconds").rstrip("0").rstrip(".")
    if isinstance(value, time):
        digits = int(math.log10(10**9 // _NANOSECONDS.get(detail, 1000)))
        return f"{value:%H:%M:%S.%f}000"[: 9 + digits].rstrip(".")
    if isinstance(value, timedelta):
        nanoseconds = value // timedelta(microseconds=1) * 1000 + getattr(value, "nanoseconds", 0)
        return str(nanoseconds // _NANOSECONDS.get(detail, 1000))
    if isinstance(value, Mapping | list):
        raise TypeError("it takes a single value")
    return str(value)


_remembered_text = lru_cache(4096, typed=True)(_text)


def list_text(value: Any, separator: str, logged: str = "", zone: str = "UTC") -> str:
    """Return a list's ids joined by the separator. It may be joined already, or be text in brackets."""
    if type(value) is str and not logged:
        text = value
    else:
        items = _plain(value, logged)
        text = separator.join([id_text(item, logged, zone) for item in (items if isinstance(items, list) else [value])])
    if "[" not in text or not re.fullmatch(r"(?s)\s*\[.*\]\s*", text, re.ASCII):
        return text
    if (joined := unbracketed(text, separator)) is None:
        raise ValueError("the list is nested, or was cut short")
    return joined


def number(value: Any, logged: str = "") -> float:
    """Return a quantity, which is NaN if it is missing. That of a time is its seconds since 1970."""
    if type(value) in (float, int):
        return float(value)
    value = _plain(value, logged)
    if isinstance(value, datetime):
        return _with_zone(value, "UTC" if logged == "timestamp" else None).timestamp()
    if isinstance(value, timedelta):
        return float(id_text(value, logged))
    return math.nan if value is None or value == "" else float(value)


def vector(value: Any, length: int) -> list[float]:
    """Return a vector's numbers, which may be text such as `[0.5, -1]`. An empty vector is missing."""
    entries = _plain(value.tolist() if hasattr(value, "tolist") else value)
    entries = re.findall(r"[^\s,;|\[\]]+", entries) if isinstance(entries, str) else entries
    if entries is None or entries == []:
        return [math.nan] * length
    if not isinstance(entries, list) or len(entries) != length:
        raise ValueError(f"it takes {length} numbers")
    return [number(entry) for entry in entries]


def time_text(value: Any, logged: str = "", zone: str = "UTC") -> str:
    """Return the time of a request as an epoch. Empty text stands for the server's own time."""
    value = _plain(value, logged)
    if isinstance(value, date) and not isinstance(value, datetime):
        value = value.isoformat()
    if isinstance(value, str) and re.match(r"\d{4}-", value):
        value = _with_zone(datetime.fromisoformat(value.replace("Z", "+00:00")), zone)
    if isinstance(value, datetime):
        value = _with_zone(value, zone if logged == "timestamp" else None).timestamp()
    return "" if value is None or value == "" else str(math.floor(float(value)))


def bracketed_items(text: str) -> list[str] | None:
    """Parse a list as JSON, Python, NumPy or Spark writes one. Return None if it is nested, or was cut short."""
    inner = re.sub(rf"\bnp\.\w+\(({_QUOTED}|[^()]*)\)", r"\1", text.strip()[1:-1])
    bare = re.sub(_QUOTED, "", inner)
    if re.search(r"[\[\]{}]|\.\.\.", bare):
        return None
    # NumPy sets items apart by spaces, but quotes those that are not numbers. It rounds floats to nine digits.
    is_spaced = "," not in bare and re.fullmatch(r"([-+.\de\s]|nan|inf|None)*", bare)
    if is_spaced and re.search(r"\.\d{8}e\+(09|[1-9])", bare):
        return None
    pattern = r"\S+" if is_spaced else r"[^,\s][^,]*"
    items = (item.strip() for item in re.findall(f"{_QUOTED}|{pattern}", inner))
    return [_unquoted(item) for item in items if item not in _NOTHING]


def unbracketed(text: str, separator: str) -> str | None:
    """Rewrite a list in brackets with the separator. Return None if it cannot be read."""
    if separator not in ", " and separator in re.sub(_QUOTED, "", text):
        return text  # The brackets belong to the items, as in [a]|[b].
    items = bracketed_items(text)
    return None if items is None else separator.join(items)


def _unquoted(item: str) -> str:
    if re.fullmatch(_QUOTED, item):
        with suppress(ValueError, SyntaxError):
            return str((json.loads if item[0] == '"' else ast.literal_eval)(item)) if "\\" in item else item[1:-1]
    return re.sub(r"^(-?\d+)\.$", r"\1", item)  # NumPy writes a whole float so.


def _plain(value: Any, logged: str = "") -> Any:
    """Return the value in Python's own types: None for every form of missing, and a list for every kind of list."""
    if value is None or isinstance(value, str | list):
        return value
    name = type(value).__name__
    if name == "datetime64":
        value = value.astype("datetime64[us]").item()
        # NumPy has no zones, and holds the times of a column that has one in UTC.
        return value.replace(tzinfo=_EPOCH.tzinfo) if value and logged.startswith("timestamp ") else value
    if name == "timedelta64":
        return value.astype("timedelta64[us]").item()
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if hasattr(value, "as_py"):
        value = value.as_py()
    elif getattr(value, "ndim", None) == 0:
        value = value.item()
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping):
        return list(value)
    return None if name == "NAType" or value != value else value


def _as_logged(value: Any, kind: str, detail: str) -> Any:
    """Undo what JSON and data frames do to a value of the logged type. Any other value stays as it is."""
    if kind == "uuid" and isinstance(value, bytes) and len(value) == 16:
        return uuid.UUID(bytes=value)
    with suppress(ValueError, ArithmeticError):
        if kind == "decimal" and isinstance(value, float | str | Decimal):
            exact = Decimal(_float_text(value, 64) if isinstance(value, float) else value)
            scaled = exact.quantize(Decimal(f"1E-{detail}"), context=Context(prec=80))
            return scaled if scaled == exact else value
        if kind == "time" and isinstance(value, str) and len(value) <= len("00:00:00.000000"):
            return time.fromisoformat(value)
        if kind in ("timestamp", "date") and isinstance(value, str):
            value = datetime.fromisoformat(value.replace("Z", "+00:00"))
        elif kind in ("timestamp", "date") and type(value) in (int, float):  # pandas writes JSON so.
            value = (_EPOCH + timedelta(milliseconds=value)).replace(tzinfo=_EPOCH.tzinfo if detail else None)
    return value.date() if kind == "date" and isinstance(value, datetime) else value


def _float_text(value: float, bits: int) -> str:
    """Write the fewest digits that give the float back, as Arrow does."""
    if math.isinf(value):
        return str(value)
    if abs(value) > EXACT[bits]:
        raise ValueError(f"a {bits}-bit float this large has lost digits, so pass the id as text or as an integer")
    if value.is_integer():
        return str(int(value))
    digits = Decimal(repr(value))
    if bits == 32:
        single = struct.pack("f", value)
        # Just above a power of two, the shortest text may be the one that is rounded up.
        contexts = (Context(places, way) for places in range(1, 10) for way in ("ROUND_HALF_EVEN", "ROUND_UP"))
        rounded = (context.create_decimal_from_float(struct.unpack("f", single)[0]) for context in contexts)
        digits = next(text for text in rounded if struct.pack("f", float(text)) == single)
    return f"{digits:f}" if -6 <= digits.adjusted() < 10 else f"{digits:e}"


def _with_zone(moment: datetime, zone: str | None) -> datetime:
    if moment.tzinfo:
        return moment
    if zone is None:
        raise ValueError("a time needs its zone")
    return datetime.combine(moment.date(), moment.time(), ZoneInfo(zone))
