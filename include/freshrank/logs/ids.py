"""Gives ids and lists of ids their text, whatever type they are stored in, and finds those that have lost digits.

`freshrank_client.values` has the rule for one value. Arrow applies it to a whole column here, wherever it can.
"""

from contextlib import suppress
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from freshrank.logs.faults import Mask, mask
from freshrank.logs.rejections import Reason, Rejection
from freshrank_client.values import EXACT, id_text, unbracketed

# Text ids keep this type from their file to their record, so that each distinct one is looked at once.
ENCODED = pa.dictionary(pa.int32(), pa.string())
# A whole number that was written as a float is the same id. Arrow and TensorFlow read these patterns alike.
WHOLE_FLOAT = r"\A(-?[0-9]+)\.0+\z"
# The point or the plus keeps out hexadecimal ids such as 12e45678.
WITH_EXPONENT = r"\A-?[0-9](\.[0-9]+[eE]\+?|[eE]\+)[0-9]{1,2}\z"


def as_text(values: pa.Array) -> pa.Array:
    """Write single values as text, in a way that `as_ids` reads as it would have read the values themselves."""
    kind = values.type
    if pa.types.is_floating(kind):
        numbers = values.cast(pa.float64()).to_numpy(zero_copy_only=False)
        whole = (numbers == np.floor(numbers)) & (np.abs(numbers) <= EXACT[kind.bit_width])
        texts = pa.array(np.where(whole, numbers, 0).astype(np.int64), mask=~whole).cast(pa.string())
        if (others := ~whole & ~np.isnan(numbers)).any():
            texts = pc.if_else(
                others, values.cast(pa.float32() if kind.bit_width < 64 else kind).cast(pa.string()), texts
            )
        if (lost := others & (np.abs(numbers) > EXACT[kind.bit_width]) & np.isfinite(numbers)).any():
            texts = pc.replace_with_mask(texts, lost, pa.array([f"{number:.17e}" for number in numbers[lost]]))
        return texts
    if pa.types.is_timestamp(kind):
        local = pc.local_timestamp(values) if kind.tz else values
        return pc.replace_substring_regex(local.cast(pa.string()), r"(\.\d*[1-9])0*\z|\.0*\z", r"\1")
    if pa.types.is_binary(kind):
        with suppress(pa.ArrowInvalid):
            return values.cast(pa.string())
        distinct = pc.dictionary_encode(values)
        return pa.array(map(id_text, distinct.dictionary.to_pylist()), pa.string()).take(distinct.indices)
    if isinstance(kind, pa.UuidType):
        return pa.array([value and id_text(value) for value in values.to_pylist()], pa.string())
    if pa.types.is_decimal(kind):  # Arrow would write a zero as 0E-10.
        return pc.if_else(pc.equal(values, 0), "0", values.cast(pa.string()))
    return values.cast(pa.string())


def as_ids(values: pa.Array) -> tuple[pa.Array, Mask]:
    """Return each value's text, and which have lost digits. Integers are left as they are, to be made text later."""
    lost = np.zeros(len(values), np.bool_)
    if pa.types.is_signed_integer(values.type):
        return values.cast(pa.int64()), lost
    if values.type == ENCODED and not may_have(values.dictionary, b".+"):
        return values, lost
    texts = as_text(values)
    if not may_have(texts, b".+"):
        return texts, lost
    distinct = pc.dictionary_encode(texts)
    words = pc.replace_substring_regex(distinct.dictionary, WHOLE_FLOAT, r"\1")
    if (raised := mask(pc.match_substring_regex(words, WITH_EXPONENT))).any():
        plain = pa.array(map(_without_exponent, words.filter(raised).to_pylist()), pa.string())
        words = pc.replace_with_mask(words, raised, plain)
    ids = words.take(distinct.indices)
    return ids, mask(pc.and_(ids.is_null(), texts.is_valid()))


def type_name(kind: pa.DataType, zone: str) -> str:
    """Name a stored type as `id_text` takes it. The name is empty if a value's text does not depend on the type."""
    if pa.types.is_dictionary(kind):
        return type_name(kind.value_type, zone)
    if hasattr(kind, "value_type"):  # The times in a list are not moved to the logs' zone.
        return type_name(kind.value_type, "UTC")
    if pa.types.is_timestamp(kind):
        return f"timestamp {zone}" if kind.tz else "timestamp"
    if pa.types.is_time(kind) or pa.types.is_duration(kind):
        return f"{'time' if pa.types.is_time(kind) else 'duration'} {kind.unit}"
    if pa.types.is_decimal(kind):
        return f"decimal {kind.scale}"
    if pa.types.is_date(kind):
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


def relisted(lists: pa.Array, items: pa.Array) -> pa.Array:
    """Return lists of the same lengths, with these items in place of their items."""
    lengths = pc.fill_null(pc.list_value_length(lists), 0).to_numpy()
    return pa.ListArray.from_arrays(np.append(0, np.cumsum(lengths)).astype(np.int32), items, mask=lists.is_null())


def in_any_item(lists: pa.Array, marked: Mask) -> Mask:
    """Given a mark for each item of the lists, say which lists have a marked item."""
    has_mark = np.zeros(len(lists), np.bool_)
    if marked.any():
        has_mark[np.repeat(np.arange(len(lists)), pc.fill_null(pc.list_value_length(lists), 0))[marked]] = True
    return has_mark


def as_joined_ids(values: pa.Array, name: str, separator: str) -> tuple[pa.Array, list[tuple[Mask, Rejection]]]:
    """Return each row's ids joined by the separator, as a request carries them, and the rows that are unusable."""
    problems = []
    if pa.types.is_list(values.type):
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
