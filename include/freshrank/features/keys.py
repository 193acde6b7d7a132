"""The 64-bit keys of (feature, value) pairs. `freshrank_models.serving` computes the same ones in an export."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from farmhash import Fingerprint64
from numpy.typing import NDArray

from freshrank.logs.arrays import ENCODED
from freshrank.logs.values import as_ids, may_have

Keys = NDArray[np.int64]

# Odd, so that multiplying by it loses no bit.
CROSS_MULTIPLIER = 0x9E3779B97F4A7C15
# Stands for the key of a row that lacks an id. No counter or sequence is kept under it.
NOBODY = 0


def salt(*columns: str) -> int:
    """What sets a feature's or a cross's keys apart from every other's."""
    return int(np.uint64(Fingerprint64("\x1f".join(("feature", *columns)))).view(np.int64))


def value_keys(column: str, values: pa.Array) -> Keys:
    """Keys of distinct strings. Hash a column's dictionary with this, not its rows."""
    hashes = np.fromiter(map(Fingerprint64, values.cast(pa.binary()).to_numpy(zero_copy_only=False)), np.uint64)
    return hashes.view(np.int64) ^ salt(column)


def encode_values(column: str, values: pa.Array) -> tuple[Keys, Keys]:
    """Return the distinct keys, and each value's index into them. Of integers, only the distinct ones are made text."""
    encoded = (
        compacted(values)
        if values.type == ENCODED
        else pc.dictionary_encode(values.cast(pa.string()) if values.type == pa.null() else values)
    )
    texts, at = encoded.dictionary.cast(pa.string()), encoded.indices
    if at.null_count:  # A null is the empty text, which may be among the values already.
        empty = texts.index("").as_py() % (len(texts) + 1)
        texts, at = pa.concat_arrays([texts, pa.array([""] * (empty == len(texts)), pa.string())]), at.fill_null(empty)
    at = at.to_numpy()
    if not may_have(texts, b".+"):
        return value_keys(column, texts), at
    merged = pc.dictionary_encode(pc.coalesce(as_ids(texts)[0], texts))
    return value_keys(column, merged.dictionary), merged.indices.to_numpy()[at]


def compacted(values: pa.DictionaryArray) -> pa.DictionaryArray:
    """Drop the entries of the dictionary that no value has."""
    is_used = np.zeros(len(values.dictionary), np.bool_)
    is_used[np.asarray(values.indices.drop_null(), np.intp)] = True
    if is_used.all():
        return values
    indices = pc.take(np.cumsum(is_used, dtype=np.int32) - 1, values.indices, boundscheck=False)
    return pa.DictionaryArray.from_arrays(indices, values.dictionary.filter(is_used), safe=False)


def cross_keys(columns: Sequence[str], parts: Sequence[Keys]) -> Keys:
    mixed = np.zeros(len(parts[0]), np.uint64)
    for part in parts:
        mixed = mixed * np.uint64(CROSS_MULTIPLIER) + part.view(np.uint64)
    return mixed.view(np.int64) ^ salt(*columns)


def id_keys(column: str, values: pa.Array) -> Keys:
    """Return the key of each value, or NOBODY where it is missing."""
    keys, at = encode_values(column, values)
    return np.where(keys == value_keys(column, pa.array([""])), NOBODY, keys)[at]


def keys_by(columns: Sequence[str], values: Mapping[str, pa.Array]) -> Keys:
    return combined_keys(columns, [id_keys(column, values[column]) for column in columns])


def combined_keys(columns: Sequence[str], parts: Sequence[Keys]) -> Keys:
    """Return one key for each row's ids in these columns, or NOBODY where any is missing."""
    return np.where(np.equal(parts, NOBODY).any(0), NOBODY, cross_keys(columns, parts))
