"""Converts logged values to ids, lists of ids, numbers and truth values, whatever types their files store them in.

`freshrank_client.values` has the rule for one id. Arrow applies it to a whole column here, wherever it can.
"""

import json
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from freshrank.errors import InputError
from freshrank.logs.arrays import ENCODED, Mask, Problem, column_or_nulls, in_any_item, mask, relisted
from freshrank.logs.rejections import Reason, Rejection
from freshrank.spec.loading import did_you_mean
from freshrank.spec.logs import Logs
from freshrank_client.values import EXACT, id_text, unbracketed

# A whole number that was written as a float is the same id. Arrow and TensorFlow read these patterns alike.
WHOLE_FLOAT = r"\A(-?[0-9]+)\.0+\z"
# The point or the plus keeps out hexadecimal ids such as 12e45678.
WITH_EXPONENT = r"\A-?[0-9](\.[0-9]+[eE]\+?|[eE]\+)[0-9]{1,2}\z"
MISSING_NUMBERS = ["", "na", "n/a", "nan", "null", "none", r"\n"]
# Strict JSON has no NaN, so a request may have this in its place. It means the same in logs.
STANDS_FOR_MISSING = np.float32(-1e38)
# 1,250 is either a thousand and more, or one and a bit. And where there is 1.250,5, so is 1.250.
_AMBIGUOUS = r"^\s*[-+]?[1-9]\d{0,2}([.,]\d{3})+([.,]\d+)?\s*$"
_NUMBER = r"^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf(inity)?)$"
_TRUTHS = {"true": "1", "false": "0"}
_ANSWERS = _TRUTHS | dict.fromkeys(("t", "yes", "y"), "1") | dict.fromkeys(("f", "no", "n"), "0")


@dataclass(frozen=True)
class LoggedColumn:
    name: str
    values: pa.Array
    logs: Logs
    where: str  # describes its origin in errors

    def as_text(self) -> pa.Array:
        return as_text(self.singles())

    def as_ids(self) -> tuple[pa.Array, list[Problem]]:
        values, lost = as_ids(self.singles())
        return values, [(lost, Rejection(Reason.LOST_DIGITS, self.name))]

    def as_joined_ids(self, separator: str) -> tuple[pa.Array, list[Problem]]:
        kind = self.values.type
        listed = types.is_list(kind) and not types.is_nested(kind.value_type)
        return as_joined_ids(self.values if listed else self.singles(), self.name, separator)

    def as_numbers(self) -> tuple[pa.Array, list[Problem]]:
        """Return the values as float32. The last problem covers all that are not numbers."""
        values, unreadable = as_numbers(self.singles(), self.logs.decimal)
        if (unclear := unreadable).any():
            has_comma = mask(pc.match_substring(texts := as_text(self.values), ","))
            unclear = unreadable & has_comma & mask(pc.match_substring_regex(texts, _AMBIGUOUS))
        values = values.cast(pa.float32(), safe=False)
        if (stands_in := pc.equal(values, pa.scalar(STANDS_FOR_MISSING))).true_count:
            values = pc.if_else(stands_in, None, values)
        return values, [
            (unclear, Rejection(Reason.AMBIGUOUS_COMMA, self.name)),
            (unreadable, Rejection(Reason.NOT_A_NUMBER, self.name)),
        ]

    def singles(self) -> pa.Array:
        kind = self.values.type
        if types.is_nested(kind):
            raise InputError(
                f"The column {self.name!r} in {self.where} holds {kind!s:.80}, not single values. A list of "
                "values goes under features.multi or features.vectors, and a structure's field is named as a.b."
            )
        is_instant = types.is_timestamp(kind) and kind.tz
        return self.values.cast(pa.timestamp(kind.unit, self.logs.timezone)) if is_instant else self.values


def logged_column(rows: pa.Table, name: str, logs: Logs, where: str) -> LoggedColumn:
    return LoggedColumn(name, column_or_nulls(rows, name), logs, where)


def require_columns(present: Collection[str], names: Collection[str], where: str) -> None:
    choices = dict.fromkeys(name for name in present if not name.startswith("__") or name in names)
    for name in names:
        if name not in choices:
            hint = did_you_mean(name, list(choices)) if len(choices) > 1 else "Check `format` and `delimiter`."
            raise InputError(f"There is no column {name!r} in {where}. {hint}")


def as_text(values: pa.Array) -> pa.Array:
    """Write single values as text, in a way that `as_ids` reads as it would have read the values themselves."""
    kind = values.type
    if types.is_floating(kind):
        numbers = values.cast(pa.float64()).to_numpy(zero_copy_only=False)
        is_whole = (numbers == np.floor(numbers)) & (np.abs(numbers) <= EXACT[kind.bit_width])
        texts = pa.array(np.where(is_whole, numbers, 0).astype(np.int64), mask=~is_whole).cast(pa.string())
        if (others := ~is_whole & ~np.isnan(numbers)).any():
            stored = values.cast(pa.float32() if kind.bit_width < 64 else kind)
            texts = pc.if_else(others, stored.cast(pa.string()), texts)
        if (lost := others & (np.abs(numbers) > EXACT[kind.bit_width]) & np.isfinite(numbers)).any():
            texts = pc.replace_with_mask(texts, lost, pa.array([f"{number:.17e}" for number in numbers[lost]]))
        return texts
    if types.is_timestamp(kind):
        local = pc.local_timestamp(values) if kind.tz else values
        return pc.replace_substring_regex(local.cast(pa.string()), r"(\.\d*[1-9])0*\z|\.0*\z", r"\1")
    if types.is_binary(kind):
        with suppress(pa.ArrowInvalid):
            return values.cast(pa.string())
        distinct = pc.dictionary_encode(values)
        return pa.array(map(id_text, distinct.dictionary.to_pylist()), pa.string()).take(distinct.indices)
    if isinstance(kind, pa.UuidType):
        return pa.array([value and id_text(value) for value in values.to_pylist()], pa.string())
    if types.is_decimal(kind):  # Arrow would write a zero as 0E-10.
        return pc.if_else(pc.equal(values, 0), "0", values.cast(pa.string()))
    return values.cast(pa.string())


def as_ids(values: pa.Array) -> tuple[pa.Array, Mask]:
    """Return each value's text, and which have lost digits. Integers are left as they are, to be made text later."""
    lost = np.zeros(len(values), np.bool_)
    if types.is_signed_integer(values.type):
        return values.cast(pa.int64()), lost
    if values.type == ENCODED and not may_have(values.dictionary, b".+"):
        return values, lost
    texts = as_text(values)
    if not may_have(texts, b".+"):
        return texts, lost
    distinct = pc.dictionary_encode(texts)
    words = pc.replace_substring_regex(distinct.dictionary, WHOLE_FLOAT, r"\1")
    if (raised := mask(pc.match_substring_regex(words, WITH_EXPONENT))).any():
        written_out = pa.array(map(_without_exponent, words.filter(raised).to_pylist()), pa.string())
        words = pc.replace_with_mask(words, raised, written_out)
    ids = words.take(distinct.indices)
    return ids, mask(pc.and_(ids.is_null(), texts.is_valid()))


def type_name(kind: pa.DataType, zone: str) -> str:
    """Name a stored type as `id_text` takes it. The name is empty if a value's text does not depend on the type."""
    if types.is_dictionary(kind):
        return type_name(kind.value_type, zone)
    if hasattr(kind, "value_type"):  # The times in a list are not moved to the logs' zone.
        return type_name(kind.value_type, "UTC")
    if types.is_timestamp(kind):
        return f"timestamp {zone}" if kind.tz else "timestamp"
    if types.is_time(kind) or types.is_duration(kind):
        return f"{'time' if types.is_time(kind) else 'duration'} {kind.unit}"
    if types.is_decimal(kind):
        return f"decimal {kind.scale}"
    if types.is_date(kind):
        return "date"
    return "uuid" if isinstance(kind, pa.UuidType) else "float32" if kind in (pa.float16(), pa.float32()) else ""


def may_have(texts: pa.Array, characters: bytes) -> bool:
    """Say quickly whether any of these characters is in any of the texts."""
    if (content := texts.buffers()[2]) is None or not len(texts):
        return False
    offsets = np.frombuffer(texts.buffers()[1], np.int32)
    used = content[int(offsets[texts.offset]) : int(offsets[texts.offset + len(texts)])].to_pybytes()
    return any(character in used for character in characters)


def _without_exponent(text: str) -> str | None:
    """Return the digits of a whole number, the text of any other, and None for one that has been rounded."""
    number = Decimal(text)
    if number != number.to_integral_value():
        return text
    mantissa = text.lower().partition("e")[0].lstrip("-").replace(".", "")
    # A spreadsheet keeps six digits of a number that has twelve or more. `as_text` writes eighteen of an inexact float.
    rounded = ("+" in text and len(mantissa) <= 6 and number.adjusted() >= 11) or len(mantissa) == 18
    return None if rounded or abs(number) > EXACT[64] else str(int(number))


def as_joined_ids(values: pa.Array, name: str, separator: str) -> tuple[pa.Array, list[Problem]]:
    """Return each row's ids joined by the separator, as a request carries them, and the rows that are unusable."""
    problems = []
    if types.is_list(values.type):
        values = _joined(relisted(values, as_text(values.flatten())), separator)
    else:
        values = as_text(values)
    if may_have(values, b"[") and (bracketed := mask(pc.match_substring_regex(values, r"(?s)^\s*\[.*\]\s*$"))).any():
        distinct = pc.dictionary_encode(values.filter(bracketed))
        texts = pa.array([unbracketed(text, separator) for text in distinct.dictionary.to_pylist()], pa.string())
        values = pc.replace_with_mask(values, bracketed, texts.take(distinct.indices))
        problems.append((bracketed & mask(values.is_null()), Rejection(Reason.NOT_A_LIST, name)))
    if may_have(values, b".+"):
        lists = pc.split_pattern(values, separator)
        ids, lost = as_ids(lists.flatten())
        values = _joined(relisted(lists, ids), separator)
        problems.append((in_any_item(lists, lost), Rejection(Reason.LOST_DIGITS, name)))
    return values, problems


def split_ids(joined: pa.Array, separator: str) -> tuple[pa.Array, np.typing.NDArray[np.int64]]:
    """Return the items that are not empty, and the row of each."""
    lists = pc.split_pattern(pc.fill_null(joined.cast(pa.string()), ""), separator)
    items = pc.list_flatten(lists)
    present = pc.not_equal(items, "")
    return items.filter(present), pc.list_parent_indices(lists).filter(present).to_numpy()


def _joined(lists: pa.Array, separator: str) -> pa.Array:
    return pc.binary_join(relisted(lists, pc.fill_null(lists.flatten(), "")), separator)


def plain_numbers(texts: pa.Array, decimal: str | None, words: dict[str, str] = _TRUTHS) -> pa.Array:
    """Rewrite numbers with a decimal point and no grouping. Missing ones become null, and other text is made empty."""
    distinct = pc.dictionary_encode(texts)
    spelt = pc.utf8_lower(pc.utf8_trim_whitespace(distinct.dictionary))
    missing = pc.is_in(spelt, pa.array(MISSING_NUMBERS))
    spelt = pc.coalesce(pa.array(words.values()).take(pc.index_in(spelt, pa.array(list(words)))), spelt)
    if decimal:
        group = "." if decimal == "," else ","
        grouped = rf"^[-+]?[1-9]\d{{0,2}}({re.escape(group)}\d{{3}})+({re.escape(decimal)}\d*)?$"
        spelt = pc.if_else(pc.match_substring_regex(spelt, grouped), pc.replace_substring(spelt, group, ""), spelt)
    if decimal != ".":
        unclear = False if decimal else pc.match_substring_regex(spelt, _AMBIGUOUS)
        spelt = pc.if_else(unclear, spelt, pc.replace_substring(spelt, ",", "."))
    spelt = pc.if_else(pc.match_substring_regex(spelt, _NUMBER), pc.utf8_ltrim(spelt, "+"), "")
    return pc.if_else(missing, None, spelt).take(distinct.indices)


def as_numbers(values: pa.Array, decimal: str | None, words: dict[str, str] = _TRUTHS) -> tuple[pa.Array, Mask]:
    """Return the values as doubles, with null for what is missing, and which of them are not numbers."""
    kind, unreadable = values.type, np.zeros(len(values), np.bool_)
    if types.is_timestamp(kind):
        return pc.divide(values.cast(pa.timestamp("us", kind.tz), safe=False).cast(pa.int64()), 1e6), unreadable
    if types.is_integer(kind) or types.is_floating(kind) or types.is_decimal(kind) or kind == pa.bool_():
        return values.cast(pa.float64(), safe=False), unreadable
    texts = as_text(values)
    # Arrow is quick to read plain numbers, but slow to fail on much else.
    if decimal != "," and not may_have(texts, b', "NnTt'):
        with suppress(pa.ArrowInvalid):
            return texts.cast(pa.float64()), unreadable
    digits = plain_numbers(texts, decimal, words)
    unreadable = mask(pc.equal(digits, ""))
    return pc.if_else(unreadable, None, digits).cast(pa.float64()), unreadable


def as_answers(values: pa.Array) -> tuple[np.typing.NDArray[np.float64], Mask]:
    """Read a label's values as numbers, with NaN for what is missing or unreadable. Also return which are missing."""
    answers, unreadable = as_numbers(values, None, _ANSWERS)
    numbers = answers.to_numpy(zero_copy_only=False)
    return numbers, np.isnan(numbers) & ~unreadable


def as_signs(values: pa.Array) -> np.typing.NDArray[np.float64]:
    """Read a label as 1, 0 or -1. Any other value becomes NaN."""
    numbers = as_answers(values)[0]
    return np.where((numbers == 0) | (np.abs(numbers) == 1), numbers, np.nan)


def plain(kind: pa.DataType) -> pa.DataType:
    """Return the nearest type that both Spark and freshrank's conversions take."""
    if types.is_dictionary(kind):
        return plain(kind.value_type)
    if isinstance(kind, pa.BaseExtensionType):
        return pa.string() if isinstance(kind, pa.UuidType) else plain(kind.storage_type)
    if types.is_unsigned_integer(kind):
        return pa.decimal128(20) if kind == pa.uint64() else pa.int64()
    if types.is_map(kind):
        return pa.map_(plain(kind.key_type), plain(kind.item_type))
    if types.is_struct(kind):
        return pa.struct((field.name, plain(field.type)) for field in kind)
    if types.is_nested(kind):
        return pa.list_(plain(kind.value_type))
    if types.is_timestamp(kind):
        return pa.timestamp("us", kind.tz and "UTC")
    if types.is_decimal(kind):
        return pa.decimal128(kind.precision, kind.scale) if kind.precision <= 38 else pa.string()
    if types.is_fixed_size_binary(kind) or kind in (pa.large_binary(), pa.binary_view()):
        return pa.binary()
    if types.is_time(kind) or kind in (pa.large_string(), pa.string_view()):
        return pa.string()
    if types.is_duration(kind):
        return pa.int64()
    return {pa.float16(): pa.float32(), pa.date64(): pa.date32()}.get(kind, kind)


def settled(stored: Iterable[pa.DataType]) -> pa.DataType:
    """Return the type that holds values of all these plain types without loss. A list stays a list."""
    kinds = list(dict.fromkeys(kind for kind in stored if kind != pa.null()))
    if any(map(types.is_list, kinds)):
        return pa.list_(settled(kind.value_type if types.is_list(kind) else kind for kind in kinds))
    if kinds and all(map(types.is_struct, kinds)):
        fields = [field for kind in kinds for field in kind]
        names = dict.fromkeys(field.name for field in fields)
        return pa.struct((name, settled(field.type for field in fields if field.name == name)) for name in names)
    if len(kinds) == 1:
        return kinds[0]
    if kinds and all(map(types.is_timestamp, kinds)):
        return pa.timestamp("us", "UTC")
    return pa.int64() if kinds and all(map(types.is_integer, kinds)) else pa.string()


def conformed(values: pa.Array, kind: pa.DataType, zone: str = "UTC") -> pa.Array:
    """Convert values to their plain type, or to a type that was settled on. `zone` is that of times that have none."""
    if values.type == kind:
        return values
    if values.null_count == len(values):
        return pa.nulls(len(values), kind)
    if types.is_dictionary(values.type):
        return conformed(values.dictionary_decode(), kind, zone)
    if isinstance(values.type, pa.BaseExtensionType):
        return conformed(as_text(values) if isinstance(values.type, pa.UuidType) else values.storage, kind, zone)
    if types.is_list(kind):
        if types.is_nested(values.type) and not types.is_struct(values.type):
            return relisted(values, conformed(values.flatten(), kind.value_type, zone))
        offsets = pa.array(range(len(values) + 1), pa.int32())
        return pa.ListArray.from_arrays(offsets, conformed(values, kind.value_type, zone), mask=values.is_null())
    if types.is_struct(kind):
        stored = dict(zip(values.type.names, values.flatten(), strict=True))
        fields = [conformed(stored.get(field.name, pa.nulls(len(values))), field.type, zone) for field in kind]
        return pa.StructArray.from_arrays(fields, fields=list(kind), mask=values.is_null())
    if kind == pa.string():
        if types.is_nested(values.type):
            return pa.array([row and json.dumps(row, default=str) for row in values.to_pylist()], kind)
        return as_text(values)
    if types.is_timestamp(kind) and kind.tz and not values.type.tz:
        values = pc.assume_timezone(values, zone, ambiguous="earliest", nonexistent="latest")
    return values.cast(kind, safe=False)
