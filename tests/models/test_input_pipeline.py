import gzip

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from freshrank.errors import PermanentError
from freshrank.records.packing import Packer, gzipped
from freshrank.records.schema import Schema
from freshrank_models.embedding.table import KeyMap
from freshrank_models.inputs.pipeline import input_pipeline, naming_damage
from tests.builders import Student, make_spec, shop_rows, with_history, write_slice
from tests.stock_reader import read_rows

SPEC = make_spec()
SCHEMA = Schema.of(SPEC)


@pytest.mark.parametrize("size", [7, 1000, 4096, 16_384, 50_000])
def test_every_row_comes_once_with_its_own_values_whatever_the_batch_size(tmp_path, size):
    # Of groups of four records, the first is short and is carried, and the second is nearly whole and passes it.
    layout = [[4500, 13], [1], [16_000], [700, 701, 3]] if size == 16_384 else [[4500, 13], [1], [700, 701, 3]]
    schema = Schema.of(
        make_spec(features=SPEC.features.model_dump() | {"sequences": {"read": {"of": "item", "length": 2}}})
    )
    slices = [
        write_slice(tmp_path, schema, [with_history(shop_rows(count, count)) for count in counts], index=index)
        for index, counts in enumerate(layout)
    ]
    stored = read_rows(*(part.path(tmp_path, shard.records) for part in slices for shard in part.shards))
    admitted = sorted({key for row in stored for key in (*row["singles"], *row["lists"][0]) if key % 3})
    row_of = {key: SCHEMA.fields + at for at, key in enumerate(admitted)}
    expected = {
        row["id"]: (
            [row_of.get(key, field) for field, key in enumerate(row["singles"])],
            [row_of.get(key, 2) for key in row["lists"][0]],
            row["numbers"],
            row["labels"],
            [row_of.get(key, 1) for key in row["sequences"][: int(row["numbers"][1])]],
        )
        for row in stored
    }

    got, sizes = [], []
    dataset = input_pipeline(schema).batches(tmp_path, slices, KeyMap(schema.fields, np.array(admitted)), size)
    for inputs, labels, _, row_ids, _ in dataset.as_numpy_iterator():
        assert len(set(inputs.rows)) == len(inputs.rows)
        lists = np.split(inputs.rows[inputs.list_items], np.cumsum(inputs.list_lengths))[:-1]
        items = (
            own[: int(length)] for own, length in zip(inputs.rows[inputs.sequences], inputs.numbers[:, 1], strict=True)
        )
        columns = zip(inputs.rows[inputs.singles], lists, inputs.numbers, labels, items, strict=True)
        got += zip(row_ids.tolist(), (tuple(value.tolist() for value in row) for row in columns), strict=True)
        sizes.append(len(row_ids))
    assert (len(got), dict(got)) == (len(stored), expected)
    assert set(sizes[:-1]) <= {16_000 if size == 16_384 else size}
    slice_order = [row_id // 1_000_000 for row_id, _ in got]
    overtaken = np.maximum.accumulate(slice_order) > slice_order
    assert overtaken.sum() < (size if size in (4096, 16_384) else 1)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[: len(data) // 2],
        lambda data: data[:900] + b"\xff" + data[901:],
        gzip.decompress,
        lambda _: b"",
    ],
)
def test_a_shard_damaged_after_planning_is_named_when_it_is_read(tmp_path, damage):
    part = write_slice(tmp_path, SCHEMA, [shop_rows(300), shop_rows(9000)])
    student = Student(tmp_path, [part], SPEC)
    path = part.path(tmp_path, part.shards[1].records)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(PermanentError, match=r"0-1\.tfrecord\.gz"):
        student.score([part])
    with pytest.raises(PermanentError, match=r"0-1\.tfrecord\.gz"):
        student.learn(1000)


@pytest.fixture(scope="module")
def scored_shard(tmp_path_factory):
    part = write_slice(records := tmp_path_factory.mktemp("records"), SCHEMA, [shop_rows(50)])
    path, ranker = part.path(records, part.shards[0].records), Student(records, [part], SPEC).ranker()

    def scores():
        return np.concatenate(
            [
                ranker.scores(batch.inputs)
                for batch in input_pipeline(SCHEMA).batches(records, [part], ranker.key_map, 50)
            ]
        )

    return records, part, path, path.read_bytes(), scores, scores()


@settings(max_examples=25)
@given(st.floats(0, 1), st.integers(0, 9), st.binary(max_size=4))
def test_any_edit_of_a_shard_gives_its_rows_or_its_name(scored_shard, where, removed, inserted):
    records, part, path, content, scores, expected = scored_shard
    at = int(where * len(content))
    path.write_bytes(content[:at] + inserted + content[at + removed :])
    try:
        with naming_damage(records, [part]):
            sound = np.array_equal(scores(), expected)
    except PermanentError as error:
        sound = path.name in str(error)
    assert sound


@pytest.mark.parametrize("name", ["planes", "items"])
def test_an_index_out_of_range_is_an_error_on_the_host_and_in_the_compiled_step(tmp_path, name):
    part = write_slice(tmp_path, SCHEMA, [shop_rows(50)])
    record = next(Packer(shop_rows(50), SCHEMA).records())
    record[name].flat[0] = record["keys_per_field"][0] if name == "planes" else len(record["keys"])
    part.path(tmp_path, part.shards[0].records).write_bytes(gzipped(record))
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"beyond its field|is not in"):
        list(input_pipeline(SCHEMA).batches(tmp_path, [part], KeyMap(SCHEMA.fields, np.empty(0, np.int64)), 10))
    with pytest.raises(PermanentError, match="beyond its field"):
        Student(tmp_path, [part], make_spec(model={"kind": "wide"}), compiled=True).learn(4096)


def test_thinning_keeps_every_positive_and_the_same_negatives_each_time_with_their_own_lists(tmp_path, monkeypatch):
    part = write_slice(tmp_path, SCHEMA, [shop_rows(9000)])
    stored = read_rows(part.path(tmp_path, part.shards[0].records))
    keys = np.unique([key for row in stored for key in row["lists"][0]])
    monkeypatch.setattr("freshrank_models.inputs.sampling.hide_some_keys", lambda block: block)

    def kept(size):
        dataset = input_pipeline(SCHEMA, 0.25).batches(tmp_path, [part], KeyMap(3, keys), size)
        found = {}
        for inputs, _, weights, row_ids, _ in dataset.as_numpy_iterator():
            lists = np.split(keys[inputs.rows[inputs.list_items] - 3], np.cumsum(inputs.list_lengths))
            found |= {i: (w, items.tolist()) for i, w, items in zip(row_ids, weights, lists, strict=False)}
        return found

    found = kept(100)
    assert found == kept(777)
    assert found == {
        r["id"]: (1 if r["labels"][0] else 4, r["lists"][0]) for r in stored if r["labels"][0] or r["id"] in found
    }
    assert (len(found) - part.positives()) / (9000 - part.positives()) == pytest.approx(0.25, abs=0.02)


def test_the_first_record_of_each_shard_can_be_read_alone(tmp_path):
    slices = [
        write_slice(tmp_path, SCHEMA, [shop_rows(rows, rows)], index=at) for at, rows in enumerate([9000, 5, 4097])
    ]
    dataset = input_pipeline(SCHEMA).firsts(tmp_path, slices, KeyMap(SCHEMA.fields, np.array([], np.int64)))
    stored = (read_rows(part.path(tmp_path, part.shards[0].records))[:4096] for part in slices)
    assert [batch.row_ids.tolist() for batch in dataset.as_numpy_iterator()] == [
        [row["id"] for row in rows] for rows in stored
    ]
