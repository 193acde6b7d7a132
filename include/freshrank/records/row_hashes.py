"""Hashes rows by their values alone. Revisions are named by these hashes, so they must never change."""

from collections.abc import Callable, Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from freshrank.features.keys import CROSS_MULTIPLIER
from freshrank.logs.faults import whole

Hashes = NDArray[np.uint64]
_ODD = np.uint64(CROSS_MULTIPLIER)
_CACHED_ROWS = 1 << 14
_MASKS = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)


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
        return ~np.asarray(values.cast(pa.int64()).fill_null(-1) if values.null_count else values, np.int64).view(
            np.uint64
        )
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
        rest = (
            eights[np.repeat(starts[long], counts) + steps]
            & _MASKS[np.minimum(np.repeat(lengths[long], counts) - steps, 8)]
        )
        words[long] += _summed(rest, counts)
    return words


def _summed(words: Hashes, counts: NDArray[np.integer]) -> Hashes:
    """Reduce each run of `counts` words to one, which depends on their order."""
    totals = np.append(np.uint64(0), np.cumsum(mixed(words + mixed(_ranks(counts) + 1))))
    ends = np.cumsum(counts)
    return np.asarray(totals[ends] - totals[ends - counts])


def _ranks(counts: NDArray[np.integer]) -> NDArray[np.int64]:
    return np.asarray(np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts))
