"""Reads records with stock TensorFlow and NumPy, as the format's documentation says, and with none of our code."""

import numpy as np
import tensorflow as tf


def key_of(column, value):
    hashes = tf.bitcast(tf.fingerprint([f"feature\x1f{column}", value]), tf.int64).numpy()
    return int(hashes[0] ^ hashes[1])


def read_rows(*paths):
    rows = []
    for serialized in tf.data.TFRecordDataset([str(path) for path in paths], "GZIP").as_numpy_iterator():
        stored = {k: v.bytes_list.value[0] for k, v in tf.train.Example.FromString(serialized).features.feature.items()}
        keys, row_ids, groups = (np.frombuffer(stored[name], "<i8") for name in ("keys", "row_ids", "groups"))
        count = len(row_ids)
        by_field = np.split(keys, np.cumsum(np.frombuffer(stored["keys_per_field"], "<i4")))
        indices = np.frombuffer(stored["indices"], "<u2").reshape(-1, count)
        lengths = np.frombuffer(stored["list_lengths"], "<i4").reshape(count, -1)
        items = iter(keys[np.frombuffer(stored["list_indices"], "<i4")].tolist())
        numbers = np.frombuffer(stored["numbers"], "<f4").reshape(-1, count)
        labels = np.frombuffer(stored["labels"], "u1").reshape(-1, count)
        places = keys[np.frombuffer(stored.get("sequences", b""), "<i4")].reshape(count, -1)
        rows += [
            {
                "id": int(row_ids[row]),
                "singles": [int(by_field[field][at]) for field, at in enumerate(indices[:, row])],
                "lists": [[next(items) for _ in range(length)] for length in lengths[row]],
                "numbers": numbers[:, row].tolist(),
                "sequences": places[row].tolist(),
                "labels": labels[:, row].tolist(),
                "weight": float(np.frombuffer(stored["weights"], "<f4")[row]),
                "group": int(groups[row]) if len(groups) else None,
                "segments": np.frombuffer(stored["segments"], "<i8")[row::count].tolist(),
            }
            for row in range(count)
        ]
    return rows
