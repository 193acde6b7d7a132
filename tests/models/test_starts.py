import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from freshrank.periods import shifted
from freshrank.records.key_counts import KeyCounts, merge_counts
from freshrank.records.schema import Schema
from freshrank.spec import KeyTable
from freshrank_models.embedding.sharding import admit
from freshrank_models.embedding.table import KeyMap, SortedKeys
from freshrank_models.training import checkpoint
from tests.builders import DAY, Student, make_spec, write_slice
from tests.models.variables import arrays

SPEC = make_spec(features={"categorical": ["item"], "numeric": ["price"]})


def day_of(folder, offset, items, price=1.0):
    """Even items are clicked 80% of the time, and odd ones 10%."""
    rng = np.random.default_rng(offset)
    clicks = (rng.random(len(items)) < np.where(items % 2, 0.1, 0.8)).astype(np.int8)
    rows = pa.table({"item": items.astype(str), "price": price * rng.random(len(items)), "_label_click": clicks})
    return [write_slice(folder, Schema.of(SPEC), [rows], shifted(DAY, offset))]


def test_old_ids_keep_their_scores_and_state_and_new_ids_are_learnt_the_day_they_come(tmp_path):
    rng, popularity = np.random.default_rng(0), 1 / np.arange(1, 51)
    first = day_of(tmp_path, 0, rng.choice(50, 8000, p=popularity / popularity.sum()))
    old = 49 - rng.choice(50, 6000, p=popularity / popularity.sum())
    second = day_of(tmp_path, 1, rng.permutation(np.concatenate([old, rng.integers(50, 60, 2000)])), price=1000)
    probe = day_of(tmp_path, 2, np.arange(62))
    parent = Student(tmp_path, first, SPEC)
    parent.learn(32)

    child = Student(tmp_path, second, SPEC, parent)
    np.testing.assert_array_equal(child.score(probe).scores, parent.score(probe).scores)
    assert (len(child.table.key_map.keys), checkpoint.load_counts(child.folder).counts.sum()) == (60, 16_000)
    kept = np.isin(child.table.key_map.keys, parent.table.key_map.keys)
    carried = child.rows().accumulators[1:]
    np.testing.assert_array_equal(carried[kept], parent.rows().accumulators[1:])
    assert (carried[~kept] == child.trainer.optimizer.initial_accumulators).all()
    np.testing.assert_equal(*(arrays(each.trainer.optimizer.adam_state) for each in (child, parent)))

    child.learn(32)
    after = child.score(day_of(tmp_path, 3, np.arange(62), price=1000)).scores[:, 0]
    assert after[50:60:2].min() > 0.65 > 0.25 > after[51:60:2].max()
    assert 0.2 < after[60] < 0.7  # never seen


def test_the_fallback_row_is_trained_even_where_no_id_is_rare(tmp_path):
    slices = day_of(tmp_path, 0, np.random.default_rng(0).integers(0, 4, 5000))
    student = Student(tmp_path, slices, SPEC)
    student.learn(32)
    assert (student.rows().accumulators[0] > student.trainer.optimizer.initial_accumulators).all()


def counted(**entries):
    """Keys named by a letter, each with its count and the day it was last seen."""
    keys, (counts, seen) = [ord(name) for name in entries], np.array(list(entries.values())).T
    return KeyCounts(np.array(keys), np.zeros(len(keys), np.int32), counts, seen.astype(np.int32))


@pytest.mark.parametrize(
    ("rules", "admitted", "remembered"),
    [
        ({}, "bcde", "abcde"),
        ({"min_count": 10}, "cd", "abcde"),
        ({"expire_after": "70d"}, "bde", "abde"),
        ({"max_rows": 2}, "de", "abde"),
    ],
)
def test_admission_expiry_and_the_cap(rules, admitted, remembered):
    counts = counted(a=(1, 100), b=(2, 100), c=(500, 30), d=(20, 93), e=(3, 100))
    key_map, kept = admit(1, counts, KeyTable(**rules))
    assert ("".join(map(chr, key_map.keys)), "".join(map(chr, kept.keys))) == (admitted, remembered)


def test_counts_add_up_over_days_and_the_table_stays_bounded_over_a_year():
    rules, counts = KeyTable(max_rows=300, expire_after="30d"), KeyCounts.none()
    for day in range(365):
        keys = np.arange(day * 50, day * 50 + 100)  # Each key occurs once, on two days running.
        today = KeyCounts(keys, np.zeros(100, np.int32), np.ones(100, np.int64), np.full(100, day, np.int32))
        key_map, counts = admit(1, merge_counts([counts, today]), rules)
        assert len(key_map.keys) <= 300
        assert len(counts.keys) <= 600
        assert day == 0 or np.isin(keys[:50], key_map.keys).all()


KEYS = st.integers(-(2**63), 2**63 - 1) | st.sampled_from([-(2**63), -1, 0, 2**63 - 1])


@given(st.sets(KEYS, max_size=8), st.lists(KEYS, max_size=8))
def test_all_three_lookups_give_the_same_row_inside_the_table(admitted, others):
    key_map = KeyMap(2, np.array(sorted(admitted), np.int64))
    asked = np.array([*admitted, *others], np.int64)
    expected = [2 + sorted(admitted).index(key) if key in admitted else 1 for key in asked.tolist()]
    assert key_map.find(asked, np.ones(len(asked), np.int32)).tolist() == expected
    assert SortedKeys(key_map).rows(asked, 1).numpy().tolist() == expected
    assert np.maximum(key_map.hash_table().lookup(tf.constant(asked)), 1).tolist() == expected
