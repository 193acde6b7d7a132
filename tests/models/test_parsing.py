"""What TensorFlow parses of a record is what was packed, at every width."""

import gzip

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf

from freshrank.records.packing import Packer, gzipped
from freshrank.records.schema import ROW_ID, WEIGHT, Schema, segment_column
from freshrank.spec.features import Features
from freshrank_models.inputs.records import Breakdowns, decode, parse
from tests.stock_reader import key_of

NAN = float("nan")
# Each column of numbers, with the bytes that a value of it takes.
NUMBERS = [
    ([NAN, NAN, NAN], 0),
    ([0.1, 0.1, 0.1], 0),
    ([7.0, NAN, 7.0], 1),
    ([-3.0, 251.0, NAN], 1),
    ([0.0, 255.0, 1.0], 2),
    ([1e6, 1e6 + 65_534, NAN], 2),
    ([0.0, 65_535.0, 1.0], 4),
    ([0.0, 0.5, NAN], 4),
    ([-np.inf, np.inf, 3e38], 4),
    ([-0.0, 1.0, 2.0], 4),
]


def parsed(columns, features, segments=0):
    count, schema = len(next(iter(columns.values()))), Schema(features=features, labels=["y"])
    (record,) = Packer(pa.table({"_label_y": np.zeros(count, np.int8)} | columns), schema).records()
    stored = parse(tf.constant(gzip.decompress(gzipped(record))[12:-4]), schema)
    block, is_sound = decode(stored, schema, lambda keys: tf.range(len(keys)), Breakdowns(segments))
    assert is_sound
    return record, block


@pytest.mark.parametrize(("values", "width"), NUMBERS)
def test_a_number_takes_the_bytes_that_it_needs_and_comes_back_exactly(values, width):
    record, arrays = parsed({"x": np.float32(values), ROW_ID: [0, 0, 0]}, Features(numeric=["x"]))
    assert record["planes"].nbytes + record["floats"].nbytes == 3 * width
    np.testing.assert_equal(arrays.numbers.numpy().T.tolist(), [np.float32(values).tolist()])


@pytest.mark.parametrize("weights", [[2.0, 2.0, 2.0], [1.0, 0.0, 0.5]])
def test_ids_weights_and_segments_come_back(weights):
    ids, segments = [-1, 2**47 + 5, 0], {segment_column(0): list("aba"), segment_column(1): list("ccd")}
    record, arrays = parsed({"x": [1.0] * 3, ROW_ID: ids, WEIGHT: weights} | segments, Features(numeric=["x"]), 2)
    assert len(record["weights"]) == len(set(weights))
    assert arrays.weights.numpy().tolist() == weights
    assert arrays.row_ids.numpy().tolist() == ids
    assert arrays.breakdowns.numpy().T[3:].tolist() == [
        [key_of("_segment", v) for v in own] for own in segments.values()
    ]


@pytest.mark.parametrize("rows", [3, 2000])
def test_lists_and_sequences_come_back_however_many_keys_a_record_has(rows):
    items = np.arange(rows * 40).reshape(rows, 40).astype(str)
    texts = ["|".join(own) for own in items]
    sequences = {"long": {"of": "a", "length": 3, "keep": "first"}, "short": {"of": "a", "length": 1, "keep": "first"}}
    columns = {"a": items[:, 5], "tags": texts, "long": texts, "short": [texts[1]] * rows}
    record, arrays = parsed(columns, Features(categorical=["a"], multi={"tags": {}}, sequences=sequences))
    keys, last = record["keys"][arrays.rows], items[-1].tolist()
    assert keys[arrays.singles[-1, 0]] == key_of("a", last[5])
    assert keys[arrays.list_items[-40:]].tolist() == [key_of("tags", item) for item in last]
    assert keys[arrays.sequences[-1]].tolist() == [key_of("a", item) for item in (*last[:3], "40")]
