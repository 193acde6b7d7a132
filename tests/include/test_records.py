import gzip
import math
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from freshrank.errors import PermanentError
from freshrank.records.key_counts import KeyCounts
from freshrank.records.manifest import Moments
from freshrank.records.schema import Schema
from freshrank.records.shards import mean_and_deviation, moments_of
from freshrank.spec.features import Features
from tests.builders import make_spec, shop_rows, write_slice
from tests.stock_reader import key_of, read_rows

SHOP = Schema.of(make_spec())
IDS = st.none() | st.sampled_from(["", "1", "01", "é", "\x00"]) | st.text(max_size=4)
LISTS = st.none() | st.text("ab|;", max_size=6)


@given(st.lists(st.tuples(IDS, IDS, LISTS, LISTS, st.none() | st.floats(width=32), st.integers(0, 1)), min_size=1))
def test_stock_tensorflow_reads_back_every_value(tmp_path_factory, rows):
    features = Features(categorical=["a", "b"], multi={"p": {}, "q": {"separator": ";"}}, numeric=["x"])
    types = {"a": pa.string(), "b": pa.string(), "p": pa.string(), "q": pa.string(), "x": pa.float32()}
    table = pa.table(list(map(list, zip(*rows, strict=True))), schema=pa.schema(types | {"_label_y": pa.int8()}))
    folder = tmp_path_factory.mktemp("records")
    part = write_slice(folder, Schema(features=features, labels=["y"]), [table])

    stored = read_rows(part.path(folder, part.shards[0].records))
    for (a, b, p, q, x, y), row in zip(rows, stored, strict=True):
        assert row["singles"] == [key_of("a", a or ""), key_of("b", b or "")]
        assert row["lists"][0] == [key_of("p", item) for item in (p or "").split("|") if item]
        assert row["lists"][1] == [key_of("q", item) for item in (q or "").split(";") if item]
        np.testing.assert_equal(row["numbers"], [math.nan if x is None else x])
        assert row["labels"] == [y]


def test_a_shard_of_several_records_counts_its_rows_keys_and_positives(tmp_path):
    rows = shop_rows(9000)
    part = write_slice(tmp_path, SHOP, [rows])
    stored = read_rows(part.path(tmp_path, part.shards[0].records))
    assert [row["id"] for row in stored] == list(range(9000))
    assert (part.rows, part.positives()) == (9000, sum(rows["_label_click"].to_pylist()))
    counts = KeyCounts.read(part.path(tmp_path, part.shards[0].key_counts))
    singles = [entry for row in stored for entry in enumerate(row["singles"])]
    items = [(2, key) for row in stored for key in row["lists"][0]]
    assert dict(zip(zip(counts.fields, counts.keys, strict=True), counts.counts, strict=True)) == Counter(
        singles + items
    )


def test_a_cross_tells_its_sides_apart(tmp_path):
    schema = Schema(features=Features(categorical=["a", "b"], crosses=[["a", "b"]]), labels=["y"])
    part = write_slice(tmp_path, schema, [pa.table({"a": list("12121"), "b": list("21122"), "_label_y": [0] * 5})])
    crosses = [row["singles"][2] for row in read_rows(part.path(tmp_path, part.shards[0].records))]
    assert (len(set(crosses)), crosses[0]) == (4, crosses[4])


def test_moments_merge_and_leave_out_what_is_not_finite():
    e = math.e
    parts = [[[e - 1, math.nan], [5, 5]], [[1 - e**3, math.inf], [5, 5]]]
    mean, deviation = mean_and_deviation(Moments.merge(moments_of(np.array(part, np.float32)) for part in parts))
    np.testing.assert_allclose([mean, deviation], [[-1, math.log(6)], [2, 1]], rtol=1e-5)


def test_columns_get_legal_and_distinct_input_names():
    schema = Schema(features=Features(categorical=["a b", "a_b", "a.b", "1st", "ü", "_group", "userId"]), labels=["y"])
    assert list(schema.inputs.values()) == ["a_b_", "a_b", "a_b__", "x1st", "x_", "x_group", "userId"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-100], r"has [\d,]+ bytes where [\d,]+ were written"),
        (lambda data: data[:500] + bytes([data[500] ^ 1]) + data[501:], "does not match its checksum"),
        (gzip.decompress, "bytes where"),
        (None, "is missing .* has 5 of its 6 files"),
    ],
)
def test_damage_is_reported_with_the_day_the_file_and_the_remedy(tmp_path, damage, message):
    part = write_slice(tmp_path, SHOP, [shop_rows(500), shop_rows(500)])
    part.verify(tmp_path)
    path = part.path(tmp_path, part.shards[1].records)
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(PermanentError, match=rf"2026-03-10 .* 0-1\.tfrecord\.gz .*{message}.* Delete"):
        part.verify(tmp_path)
