"""Hashes rows by their values alone. Revisions are named by these hashes, so they must never change.

A row's *fingerprint* is a hash that its copies share. Each shard keeps those of its rows.
"""

from collections.abc import Callable, Collection, Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from freshrank.features.keys import CROSS_MULTIPLIER
from freshrank.labels import UNKNOWN_LABEL
from freshrank.logs.arrays import ENCODED, Mask, mask, whole
from freshrank.logs.times import HOUR_MICROS
from freshrank.logs.values import as_ids
from freshrank.records.schema import GROUP, REQUEST, Schema, label_column
from freshrank.spec import Spec
from freshrank.spec.common import ITEM_NAMES, USER_NAMES, is_named

Hashes = NDArray[np.uint64]
_ODD = np.uint64(CROSS_MULTIPLIER)
_CACHED_ROWS = 1 << 14
_MASKS = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)
# The hash. Without `logs.id`, its upper half is shared by the rows of the same ids within the same hour.
FINGERPRINT = "__fingerprint"
# Whether it was made of the event's id, or of its user and item. Otherwise it was made of all the row's features.
IS_NAMED = "__is_named"
# A hash of what else two copies would share: the user and the item if there is `logs.id`, and otherwise all features.
SUBJECT = "__subject"
MAIN_LABEL = "__main_label"
# Of two copies, that with more of this stays: a true label counts for more than a false one, and that than a null.
OUTCOME = "__outcome"
# The hash of the whole row, whose sums name revisions.
CONTENT = "__content"
# What tells apart the rows that are expanded from one request.
LISTED = ("item", "position")
STORED = pa.schema({FINGERPRINT: pa.int64(), SUBJECT: pa.uint32(), MAIN_LABEL: pa.int8()})
_UPPER = np.uint64(0xFFFFFFFF << 32)


def mixed(values: NDArray[np.int64] | Hashes) -> Hashes:
    result = values.view(np.uint64)
    for _ in range(2):
        result = result * _ODD
        result ^= result >> np.uint64(32)
    return result


def row_hashes(rows: pa.Table, time: NDArray[np.int64]) -> Hashes:
    return with_feature_hashes(rows, time, rows.column_names)[0]


def with_feature_hashes(rows: pa.Table, time: NDArray[np.int64], labels: Collection[str]) -> tuple[Hashes, Hashes]:
    """Return each row's hash, and one that leaves out its time and its labels."""
    hashes = np.stack([mixed(time), np.zeros(len(time), np.uint64)])
    columns = [(_words_of(whole(rows[at])), 1 if name in labels else 2) for at, name in enumerate(rows.column_names)]
    for start in range(0, len(time), _CACHED_ROWS):
        for words, count in columns:
            block = hashes[:count, (cut := slice(start, start + _CACHED_ROWS))]
            block ^= words(cut)
            block *= _ODD
            block ^= block >> np.uint64(29)
    return hashes[0], hashes[1]


def _words_of(values: pa.Array) -> Callable[[slice], Hashes]:
    if not pa.types.is_dictionary(values.type):
        return lambda rows: _words(values[rows])
    words = np.append(_words(values.dictionary), np.uint64(0))
    indices = (values.indices.fill_null(-1) if values.null_count else values.indices).to_numpy()
    return lambda rows: words.take(indices[rows], mode="wrap")


def _words(values: pa.Array) -> Hashes:
    """Reduce each value to 64 bits. A missing one is 0, whatever its type."""
    if pa.types.is_list(values.type):
        return _summed(_words(values.flatten()), pc.fill_null(pc.list_value_length(values), 0).to_numpy())
    if pa.types.is_integer(values.type):
        filled = values.cast(pa.int64()).fill_null(-1) if values.null_count else values
        return ~np.asarray(filled, np.int64).view(np.uint64)
    if pa.types.is_floating(values.type):
        numbers = values.to_numpy(zero_copy_only=False)
        return np.asarray(~numbers.view(np.uint32) * (numbers == numbers), np.uint64)
    texts = values.fill_null("") if values.null_count else values
    offsets = np.frombuffer(texts.buffers()[1], np.int32)[texts.offset : texts.offset + len(texts) + 1]
    content = np.zeros(offsets[-1] - offsets[0] + 8, np.uint8)
    content[:-8] = np.frombuffer(texts.buffers()[2] or b"", np.uint8)[offsets[0] : offsets[-1]]
    eights = np.ndarray(len(content) - 7, "<u8", content, strides=1)  # the eight bytes from each offset
    starts, lengths = offsets[:-1] - offsets[0], np.diff(offsets)
    words: Hashes = eights[starts] & _MASKS[np.minimum(lengths, 8)]
    if len(long := np.flatnonzero(lengths > 8)):
        counts = (lengths[long] - 1) // 8
        steps = 8 * (_ranks(counts) + 1)
        masks = _MASKS[np.minimum(np.repeat(lengths[long], counts) - steps, 8)]
        words[long] += _summed(eights[np.repeat(starts[long], counts) + steps] & masks, counts)
    return words


def _summed(words: Hashes, counts: NDArray[np.integer]) -> Hashes:
    """Reduce each run of `counts` words to one, which depends on their order."""
    totals = np.append(np.uint64(0), np.cumsum(mixed(words + mixed(_ranks(counts) + 1))))
    ends = np.cumsum(counts)
    return np.asarray(totals[ends] - totals[ends - counts])


def _ranks(counts: NDArray[np.integer]) -> NDArray[np.int64]:
    return np.asarray(np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts))


def fingerprints(
    spec: Spec, logged: pa.Table, values: pa.Table, times: NDArray[np.int64], features: Hashes
) -> dict[str, pa.Array]:
    """Given some rows' `logs.id` and LISTED columns as they were logged, their values and their features' hashes."""
    inputs, none = Schema.of(spec).inputs, np.zeros(len(times), np.int64)
    ids = [*spec.features.categorical, *spec.features.keys_only]

    def named(patterns: list[str]) -> list[pa.ChunkedArray]:
        return [values[inputs[name]] for name in ids if is_named(patterns, name)]

    users = [values[name] for name in (GROUP, REQUEST) if name in values.column_names] or named(USER_NAMES)
    items = [logged[name] for name in LISTED] if spec.logs.expand else named(ITEM_NAMES)
    alike = mixed(features ^ _hashed(items[:1], none)[0] if spec.logs.expand else features)
    if spec.logs.id:
        hashes, has_ids = _hashed([logged[spec.logs.id], *(items if spec.logs.expand else [])], none)
        subject = _hashed([*users, *(items or (values[inputs[name]] for name in ids))], none)[0]
    else:
        subject = alike
        hashes, has_ids = _hashed([*users, *items], none) if users and items else (subject, none > 0)
        hashes = _with_time(hashes, times) if has_ids.any() else hashes
    if not has_ids.all():
        hashes = np.where(has_ids, hashes, _with_time(alike, times))
    labels = [values[label_column(name)].to_numpy() for name in spec.labels]
    outcome = np.sum([(label + 1) % (UNKNOWN_LABEL + 1) for label in labels], 0, np.int16)
    columns = hashes.view(np.int64), has_ids, subject.astype(np.uint32), labels[0], outcome
    return dict(zip((FINGERPRINT, IS_NAMED, SUBJECT, MAIN_LABEL, OUTCOME), map(pa.array, columns), strict=True))


def _hashed(columns: Iterable[pa.ChunkedArray], none: NDArray[np.int64]) -> tuple[Hashes, Mask]:
    """Hash ids by their text, which is the same in every format. Also return the rows that lack none of them."""
    ids = (as_ids(whole(column))[0] for column in columns)
    texts = [column if column.type == ENCODED else column.cast(pa.string()) for column in ids]
    has_all = np.all([none == 0, *(mask(pc.not_equal(column, "")) for column in texts)], 0)
    return mixed(row_hashes(pa.table(texts, [""] * len(texts)), none)), has_all


def _with_time(hashes: Hashes, times: NDArray[np.int64]) -> Hashes:
    hourly = mixed(hashes ^ mixed(times // HOUR_MICROS))
    return hourly ^ (mixed(mixed(hashes) ^ mixed(times)) & ~_UPPER)
