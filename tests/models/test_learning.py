import time

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf

from freshrank.errors import InputError, PermanentError
from freshrank.records.schema import Schema
from freshrank_models.inputs.pipeline import input_pipeline
from freshrank_models.training import checkpoint
from freshrank_models.training.passes import Limits, cut_passes
from freshrank_models.training.trainer import Schedule
from tests.builders import Student, make_spec, write_slice
from tests.threaded_workers import together

SPEC = make_spec(features={"categorical": ["user", "item"], "multi": {"tags": {}}}, table={"min_count": 1})
SCHEMA = Schema.of(SPEC)
ROW_BYTES = 2 * 4 * 5


@pytest.fixture
def slices(tmp_path):
    """Eight of one shard each. Users drift, items stay, and tags return after a slice's absence."""

    def rows(at):
        rng = np.random.default_rng(at)
        item = rng.integers(0, 10, 320)
        return pa.table(
            {
                "user": rng.integers(80 * at, 80 * at + 100, 320),
                "item": item,
                "tags": [f"{at % 2}-{tag}" for tag in rng.integers(0, 5, 320)],
                "_label_click": (rng.random(320) < 0.1 + 0.6 * (item % 2)).astype(np.int8),
            }
        )

    return [write_slice(tmp_path, SCHEMA, [rows(at)], index=at) for at in range(8)]


@pytest.mark.parametrize(("budget_rows", "passes"), [(125, 8), (300, 3)])
def test_a_table_larger_than_the_budget_learns_exactly_what_one_in_memory_does(
    tmp_path, slices, monkeypatch, budget_rows, passes
):
    monkeypatch.setattr(
        "freshrank_models.training.trainer.FINAL_RATE_SCALE", 1
    )  # Otherwise the rate changes at other steps.
    whole, tiered = Student(tmp_path, slices, SPEC), Student(tmp_path, slices, SPEC)
    on_device = []
    done = tiered.learn(
        16, budget_rows * ROW_BYTES, report=lambda _: on_device.append(len(tiered.trainer.ranker.table.values.numpy()))
    )
    assert (whole.learn(16).passes, done.passes, done.rows) == (1, passes, 2560)
    assert max(on_device) <= budget_rows < whole.table.key_map.rows / 2
    np.testing.assert_array_equal(tiered.rows(), whole.rows())


def test_a_slice_is_cut_between_its_shards(tmp_path):
    shards = [pa.table({"user": np.arange(50) + 50 * at, "item": [1] * 50, "tags": [""] * 50}) for at in range(5)]
    part = write_slice(tmp_path, SCHEMA, [shard.append_column("_label_click", [[0, 1] * 25]) for shard in shards])
    done = Student(tmp_path, [part], SPEC).learn(32, 104 * ROW_BYTES)
    assert (done.passes, done.rows) == (3, 250)


def test_the_first_passes_are_short_so_that_training_starts_at_once(tmp_path, slices, monkeypatch):
    monkeypatch.setattr("freshrank_models.training.passes.FIRST_PASS_SAMPLES", 300)
    monkeypatch.setattr("freshrank_models.training.passes.GROWTH", 2)
    passes = cut_passes(tmp_path, slices, Student(tmp_path, slices, SPEC).table, Limits(1 << 30))
    assert [len(one.assignments[0]) for one in passes] == [1, 2, 5]


def test_a_budget_that_no_shard_fits_names_the_setting(tmp_path, slices):
    with pytest.raises(InputError, match=r"uses [\d,]+ bytes .* FRESHRANK_TABLE_MEMORY allows 400"):
        Student(tmp_path, slices, SPEC).learn(16, 400)


def test_time_spent_waiting_for_a_batch_is_counted(tmp_path, slices):
    student = Student(tmp_path, slices, SPEC)

    def late(batch):
        with tf.control_dependencies([tf.numpy_function(lambda: time.sleep(0.2), [], [])]):
            return batch._replace(weights=tf.identity(batch.weights))

    student.trainer.load(student.rows())
    dataset = input_pipeline(SCHEMA).batches(tmp_path, slices, student.table.key_map, 512).map(late)
    done = student.trainer.learn(dataset, Schedule(512, 2560))
    # Each batch but the first is on its way while a step runs.
    assert done.steps * 0.12 <= done.waited < done.seconds


@pytest.mark.parametrize("name", ["table.npy", "accumulators.npy", "keys.npy", "dense.npz"])
def test_a_checkpoint_cut_short_is_named(tmp_path, slices, name):
    folder = Student(tmp_path, slices, SPEC).saved()
    (folder / name).write_bytes((folder / name).read_bytes()[:-50])
    with pytest.raises(PermanentError, match=f"{folder.name} is damaged"):
        checkpoint.resume(folder)


def test_int8_vectors_are_within_half_a_step_and_wide_weights_are_exact(tmp_path, slices):
    student = Student(tmp_path, slices, SPEC)
    student.learn(16)
    exact = student.rows().values
    vectors, wide = student.ranker("int8").table.look_up(tf.range(len(exact)))
    np.testing.assert_array_equal(wide, exact[:, 4:])
    error = np.abs(vectors - exact[:, :4]).max(1) / np.abs(exact[:, :4]).max(1)
    assert 0.4 / 127 < error.max() < 0.501 / 127


def test_no_pass_has_more_entries_than_a_scatter_can_count(tmp_path, slices):
    table = Student(tmp_path, slices, SPEC).table
    assert Limits(1 << 40).most_rows(table) == (2**31 - 1) // 5


def passes_of_two(folder, slices, limits, skipped=0):
    def cut(workers):
        table = Student(folder, slices, SPEC, workers=workers).table
        return list(cut_passes(folder, slices, table, limits, workers, skipped))

    return together(2, cut)[0]


def test_shards_are_assigned_by_lookups_so_that_long_lists_make_small_batches(tmp_path):
    def shard(items):
        tags = ["|".join(map(str, range(items)))] * 100
        return pa.table({"user": range(100), "item": [1] * 100, "tags": tags, "_label_click": [0, 1] * 50})

    slices = [write_slice(tmp_path, SCHEMA, [shard(items)], index=at) for at, items in enumerate([10, 1, 1, 1, 1])]
    (only,) = passes_of_two(tmp_path, slices, Limits(1 << 30))
    assert [[part.index for part in assignment] for assignment in only.assignments] == [[0], [1, 2, 3, 4]]
    assert [only.batch_size(rank, 50) for rank in (0, 1)] == [10, 40]


def test_no_pass_gives_a_worker_more_than_half_its_cache(tmp_path, slices):
    limits = Limits(1 << 30, 5 * slices[0].shards[0].records.size)
    passes = passes_of_two(tmp_path, slices, limits, skipped=1)
    assert [([len(assignment) for assignment in one.assignments], one.reaches) for one in passes] == [
        ([2, 2], 5),
        ([2, 1], 8),
    ]
