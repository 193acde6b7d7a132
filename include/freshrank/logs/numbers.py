"""Reads numbers and truth values, which may be logged as text."""

import re
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from freshrank.logs.faults import Mask, mask
from freshrank.logs.ids import as_text, may_have

MISSING_NUMBERS = ["", "na", "n/a", "nan", "null", "none", r"\n"]
# Strict JSON has no NaN, so a request may have this in its place. It means the same in logs.
STANDS_FOR_MISSING = np.float32(-1e38)
# 1,250 is either a thousand and more, or one and a bit. And where there is 1.250,5, so is 1.250.
_AMBIGUOUS = r"^\s*[-+]?[1-9]\d{0,2}([.,]\d{3})+([.,]\d+)?\s*$"
_NUMBER = r"^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf(inity)?)$"
_TRUTHS = {"true": "1", "false": "0"}
_ANSWERS = _TRUTHS | dict.fromkeys(("t", "yes", "y"), "1") | dict.fromkeys(("f", "no", "n"), "0")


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
    if pa.types.is_timestamp(kind):
        return pc.divide(values.cast(pa.timestamp("us", kind.tz), safe=False).cast(pa.int64()), 1e6), unreadable
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind) or kind == pa.bool_():
        return values.cast(pa.float64(), safe=False), unreadable
    texts = as_text(values)
    # Arrow is quick to read plain numbers, but slow to fail on much else.
    if decimal != "," and not may_have(texts, b', "NnTt'):
        with suppress(pa.ArrowInvalid):
            return texts.cast(pa.float64()), unreadable
    plain = plain_numbers(texts, decimal, words)
    unreadable = mask(pc.equal(plain, ""))
    return pc.if_else(unreadable, None, plain).cast(pa.float64()), unreadable


def has_unclear_comma(values: pa.Array) -> Mask:
    texts = as_text(values)
    return mask(pc.and_(pc.match_substring(texts, ","), pc.match_substring_regex(texts, _AMBIGUOUS)))


def as_answers(values: pa.Array) -> tuple[np.typing.NDArray[np.float64], Mask]:
    """Read a label's values as numbers, with NaN for what is missing or unreadable. Also return which are missing."""
    answers, unreadable = as_numbers(values, None, _ANSWERS)
    numbers = answers.to_numpy(zero_copy_only=False)
    return numbers, np.isnan(numbers) & ~unreadable


def as_signs(values: pa.Array) -> np.typing.NDArray[np.float64]:
    """Read a label as 1, 0 or -1. Any other value becomes NaN."""
    numbers = as_answers(values)[0]
    return np.where((numbers == 0) | (np.abs(numbers) == 1), numbers, np.nan)
