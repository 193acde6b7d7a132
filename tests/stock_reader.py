"""Reads records with stock TensorFlow and NumPy, as the format's documentation says, and with none of our code."""

import gzip
from functools import cache

import numpy as np
import tensorflow as tf


@cache
def key_of(column, value):
    hashes = tf.bitcast(tf.fingerprint([f"feature\x1f{column}", value]), tf.int64).numpy()
    return int(hashes[0] ^ hashes[1])


def read_rows(*paths):
    records = tf.data.TFRecordDataset([str(path) for path in paths], "GZIP").as_numpy_iterator()
    return [row for record in records for row in rows_in(tf.train.Example.FromString(record).features.feature)]


def read_rows_quickly(*paths):
    """Cuts the files into records by their lengths, since a TensorFlow data set takes longer to start than to read."""
    rows = []
    for path in paths:
        content, at = gzip.decompress(path.read_bytes()), 0
        while at < len(content):
            end = at + 12 + int.from_bytes(content[at : at + 8], "little")
            rows += rows_in(tf.train.Example.FromString(content[at + 12 : end]).features.feature)
            at = end + 4
    return rows


def rows_in(features):
    def stored(name, kind):
        return np.frombuffer(features[name].bytes_list.value[0] if name in features else b"", kind)

    count, singles, lists, sequences, labels = stored("shape", "<i4")
    widths, planes = stored("widths", "u1"), iter(stored("planes", "u1").reshape(-1, count))
    columns = np.zeros((len(widths), count), np.uint16)
    for shift, which in ((0, np.isin(widths, [1, 2])), (8, widths == 2)):
        for at in np.flatnonzero(which):
            columns[at] += next(planes).astype(np.uint16) << shift
    bases = stored("bases", "<f4")
    sizes = np.cumsum([len(bases), singles, lists, sequences, labels, 4])
    codes, indices, list_lengths, which_lists, labels, ids, segments = np.split(columns, sizes)

    widths = widths[: len(bases)]
    numbers = np.where(codes == np.where(widths == 1, 255, 65535)[:, None], np.nan, codes + bases[:, None])
    numbers[widths == 4] = stored("floats", "<f4").reshape(-1, count)

    keys = stored("keys", "<i8")
    by_field = np.split(keys, np.cumsum(stored("keys_per_field", "<i4")))
    by_segment = np.split(stored("segment_keys", "<i8"), np.cumsum(stored("keys_per_segment", "<i4")))
    items = iter(keys[stored("items", "<u2" if len(keys) <= 65536 else "<i4")].tolist())
    own_lists = [[[next(items) for _ in range(length)] for length in lengths] for lengths in list_lengths.T.tolist()]
    lengths = iter(stored("sequence_lengths", "<u2"))
    histories = [[[next(items) for _ in range(next(lengths))] for _ in range(own.max() + 1)] for own in which_lists]
    weights, groups = np.broadcast_to(stored("weights", "<f4"), count), stored("groups", "<i8")

    def looked_up(keys, positions):
        return np.array([field[at] for field, at in zip(keys, positions, strict=False)]).reshape(-1, count).T.tolist()

    by_row = {
        "id": ids.T.copy().view("<i8").ravel().tolist(),
        "singles": looked_up(by_field, indices),
        "lists": own_lists,
        "numbers": numbers.T.tolist(),
        "sequences": [
            [key for lists, at in zip(histories, chosen, strict=True) for key in lists[at]]
            for chosen in which_lists.T.tolist()
        ],
        "labels": labels.T.tolist(),
        "weight": weights.tolist(),
        "group": groups.tolist() or [None] * count,
        "segments": looked_up(by_segment, segments),
    }
    return [dict(zip(by_row, row, strict=True)) for row in zip(*by_row.values(), strict=True)]
