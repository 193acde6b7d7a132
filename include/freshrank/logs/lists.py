"""Reads lists, which may be logged as lists, as text with separators, or as text in brackets."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from freshrank.logs.faults import Mask, mask
from freshrank.logs.ids import as_ids, as_text, may_have
from freshrank.logs.rejections import Reason, Rejection
from freshrank_client.values import unbracketed


def relisted(lists: pa.Array, items: pa.Array) -> pa.Array:
    """Return lists of the same lengths, with these items in place of their own."""
    lengths = pc.fill_null(pc.list_value_length(lists), 0).to_numpy()
    return pa.ListArray.from_arrays(np.append(0, np.cumsum(lengths)).astype(np.int32), items, mask=lists.is_null())


def in_any_item(lists: pa.Array, marked: Mask) -> Mask:
    """Given a mark for each item of the lists, say which lists have a marked item."""
    found = np.zeros(len(lists), np.bool_)
    if marked.any():
        found[np.repeat(np.arange(len(lists)), pc.fill_null(pc.list_value_length(lists), 0))[marked]] = True
    return found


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
