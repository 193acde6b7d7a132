"""How the model encodes and uses counters, sequences, text and time."""

import math
import time
from datetime import datetime
from zoneinfo import ZoneInfo

import keras
import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf

from freshrank.records.schema import Schema
from freshrank_models.embedding.table import KeyMap, SortedKeys
from freshrank_models.inputs.pipeline import input_pipeline
from freshrank_models.layers import Attended, Attention, Rates
from freshrank_models.serving.request import RawRequest, local_seconds
from freshrank_models.serving.twins import TWINS
from tests.builders import Student, make_spec, shop_rows, with_history, write_slice
from tests.stock_reader import key_of, read_rows

LOGS = {"path": "/logs/{day}", "time": "at"}
COUNTED = {"categorical": ["user", "item"], "counters": {"stats": {"by": "item", "windows": ["1d"]}}}


def recorded(tmp_path, features, **columns):
    count = len(next(iter(columns.values())))
    schema = Schema.of(make_spec(features=features, logs=LOGS))
    part = write_slice(tmp_path, schema, [pa.table(columns | {"_label_click": [0] * count})])
    return schema, read_rows(part.path(tmp_path, part.shards[0].records))


def with_counter(rows, values):
    return rows.append_column("_history_stats", pa.FixedSizeListArray.from_arrays(np.float32(values).ravel(), 3))


def test_attention_weighs_each_item_by_its_likeness_and_leaves_out_unfilled_places():
    candidates, items = tf.constant([[1.0, 0], [0, 0]]), tf.constant([[[2.0, 0], [0, 1], [9, 9]]])
    found = Attention(2, 3)(Attended(candidates, items, tf.constant([[True, True, False]] * 2)))
    alike = 2 / (1 + math.exp(-2))
    np.testing.assert_allclose(found, np.array([[2 * alike, 1], [2, 1]]) / math.sqrt(2), rtol=1e-6)


def test_a_rate_is_smoothed_towards_the_overall_one():
    rates = Rates(Schema.of(make_spec(features=COUNTED, logs=LOGS)))
    rates.overall.assign([0.1])
    found = rates(tf.constant([[np.nan, 0, 0], [5, 100, 10], [5, 20, 18], [np.nan] * 3]))
    # The prior is 2 clicks in 20 impressions, so 18 more in 20 make an even chance.
    np.testing.assert_allclose(found[:, 0], [0, 0, math.log(9), 0], atol=1e-6)


@pytest.mark.parametrize(("keep", "kept"), [("last", "cb"), ("first", "ab")])
def test_a_logged_history_keeps_its_newest_items_under_the_candidates_keys(tmp_path, keep, kept):
    features = {
        "categorical": ["item"],
        "multi": {"tags": {"max_length": 2, "keep": keep}},
        "sequences": {"read": {"of": "item", "length": 2, "keep": keep}},
    }
    _, (row, empty) = recorded(tmp_path, features, item=["b", "b"], read=["a|b||c", None], tags=["a|b|c", ""])
    assert row["sequences"] == [key_of("item", item) for item in kept]
    assert row["lists"] == [[key_of("tags", tag) for tag in sorted(kept)]]
    assert row["numbers"] == [2, 1]
    assert empty["numbers"] == [0, 0]


def test_a_record_may_have_more_items_in_its_sequences_than_16_bits_can_tell_apart(tmp_path):
    items = np.arange(21 * 4096).astype(str)
    read = [""] * (20 * 4096) + ["|".join(own) for own in items[: 20 * 4096].reshape(-1, 20)]
    features = {"categorical": ["item"], "sequences": {"read": {"of": "item", "length": 20}}}
    _, rows = recorded(tmp_path, features, item=items, read=read)
    assert rows[-1]["singles"] == [key_of("item", items[-1])]
    assert rows[-1]["sequences"][0] == key_of("item", items[20 * 4096 - 1])


def test_text_is_cut_into_the_same_words_in_records_and_in_the_model(tmp_path):
    scripts = [*range(0x20, 0x530), *range(0x1E00, 0x2070), *range(0x3000, 0x3100), *range(0xFF00, 0xFF60)]
    texts = ["Rock'n'Roll, 2026: 東京 ΟΔΟΣ", "", *(f"a{chr(code)}b {chr(code)}" for code in scripts)]
    schema, rows = recorded(tmp_path, {"text": ["title"]}, title=texts)
    words = ["rock", "n", "roll", "2026", "東", "京", "οδοσ"]
    assert rows[0]["lists"] == [[key_of("title", word) for word in words]]
    request = RawRequest(tf.constant(len(texts)), {"title": tf.constant(texts)})
    ((keys, owners, _),) = TWINS[type(schema.lists[0])](schema.lists, request)
    served = tf.RaggedTensor.from_value_rowids(keys, owners, len(texts)).to_list()
    assert [text for text, row, own in zip(texts, rows, served, strict=True) if row["lists"] != [own]] == []


@pytest.mark.parametrize("zone", ["UTC", "Europe/Paris", "Australia/Lord_Howe", "Asia/Kathmandu"])
def test_the_model_tells_local_time_as_zoneinfo_does(zone):
    seconds = [*range(1_774_742_400, 1_775_400_000, 899), *np.random.default_rng(0).integers(2e8, 4e9, 500).tolist()]
    expected = [at + datetime.fromtimestamp(at, ZoneInfo(zone)).utcoffset().total_seconds() for at in seconds]
    for unit in ("", ".5", "000", "999999"):
        assert local_seconds(tf.constant([f"{at}{unit}" for at in seconds]), zone).numpy().tolist() == expected
    assert local_seconds(tf.constant([""]), "UTC").numpy() == pytest.approx(time.time(), abs=600)


def test_training_hides_most_ids_that_a_counter_shows_to_be_new(tmp_path):
    spec, ages = make_spec(features=COUNTED, logs=LOGS), np.tile([np.nan, 30], 2000)
    counted = with_counter(shop_rows(4000), np.column_stack([ages, ages, ages]))
    first_day = with_counter(shop_rows(4000), np.full((4000, 3), np.nan))

    def hidden(rows):
        slices = [write_slice(tmp_path, Schema.of(spec), [rows])]
        key_map = Student(tmp_path, slices, spec).table.key_map
        (batch,) = input_pipeline(Schema.of(spec), 1).batches(tmp_path, slices, key_map)
        return (batch.inputs.rows.numpy()[batch.inputs.singles] < 2).reshape(-1, 2, 2).mean(0)

    np.testing.assert_allclose(hidden(counted), [[0.01, 0.9], [0.01, 0.01]], atol=0.02)
    np.testing.assert_allclose(hidden(first_day), 0.01, atol=0.02)


def test_a_model_ignores_a_counter_until_it_has_been_trained_on_some_history(tmp_path):
    spec = make_spec(features=COUNTED, logs=LOGS)
    nothing, some = (
        [write_slice(tmp_path, Schema.of(spec), [with_counter(shop_rows(500), [values] * 500)], index=at)]
        for at, values in enumerate([[np.nan, 0, 0], [24, 900, 800]])
    )
    first = Student(tmp_path, nothing, spec)
    first.learn(32)
    np.testing.assert_array_equal(first.score(some).scores, first.score(nothing).scores)
    second = Student(tmp_path, some, spec, parent=first)
    assert np.abs(second.score(some).scores - second.score(nothing).scores).min() > 0.01


class OwnAttention(keras.Layer):
    def __init__(self, labels):
        super().__init__()
        self.out = keras.layers.Dense(labels)

    def call(self, fields, numbers, sequences, training=False):
        assert fields.shape[1] == 1
        candidate, items, mask = sequences["read"]
        return self.out(keras.ops.sum(items * keras.ops.cast(mask, "float32")[:, :, None], 1) * candidate)


def test_a_custom_network_that_asks_for_the_sequences_gets_them(tmp_path):
    features = {"categorical": ["item"], "sequences": {"read": {"of": "item", "length": 3}}}
    spec = make_spec(features=features, model={"kind": "custom", "network": f"{__name__}:OwnAttention"})
    student = Student(tmp_path, [write_slice(tmp_path, Schema.of(spec), [with_history(shop_rows(500))])], spec)
    before = student.trainer.ranker.network.out.kernel.numpy()
    student.learn(32)
    assert (student.trainer.ranker.network.out.kernel.numpy() != before).all()


def test_looking_keys_up_never_gathers_from_their_variable_which_would_make_each_read_a_copy():
    rows = tf.function(SortedKeys(KeyMap(1, np.arange(9))).rows).get_concrete_function(tf.constant([3], tf.int64), 0)
    assert [op.type for op in rows.graph.get_operations() if "Variable" in op.type or "Resource" in op.type] == [
        "ReadVariableOp"
    ]
