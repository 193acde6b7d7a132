import math

import keras
import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
from sklearn.metrics import roc_auc_score

from freshrank.errors import InputError, PermanentError
from freshrank.lifecycle.plan import batch_size_for
from freshrank.records.schema import Schema
from freshrank.spec import Model
from freshrank.spec.features import Features
from freshrank_jobs.server.servable import Servable
from freshrank_models.export import export
from freshrank_models.inputs.batch import Inputs
from freshrank_models.inputs.pipeline import input_pipeline
from freshrank_models.ranker import Ranker
from freshrank_models.scorer import score
from freshrank_models.training.step import STEPS_BETWEEN_CHECKS
from freshrank_models.training.trainer import Schedule
from tests.builders import Student, make_spec, shop_rows, write_slice

SPEC = make_spec()
SCHEMA = Schema.of(SPEC)


def begin(folder, rows):
    return Student(folder, [write_slice(folder, SCHEMA, [rows])], SPEC)


def test_the_logit_is_the_wide_sum_plus_the_deep_output():
    schema = Schema(features=Features(categorical=["a"], multi={"b": {}}, numeric=["x"]), labels=["y"])
    table = np.array([[2, 10], [3, 100]], np.float32)  # a vector of one number, then the wide weight
    ranker = Ranker(schema, Model(embedding_dim=1, hidden=[1]))
    ranker.table.values.assign(table)
    for weight in ranker.trainable_weights.values():
        weight.assign(tf.ones_like(weight))
    inputs = Inputs(*map(tf.constant, ([0, 1], [[0]], [1, 1, 1, 1], [[4]], [[math.e - 1]])), tf.zeros([1, 0], tf.int32))
    # The list of four pools to twice its item, x scales to 1, and its curve is flat at 10.
    wide, deep = ranker.wide_gain * (10 + 200) + 1 + 1 + 10, (2 + 6 + 1 + 1) + 1
    assert ranker.logits(inputs, *ranker.table.look_up(inputs.rows)).numpy().item() == pytest.approx(wide + deep)


def test_one_pass_finds_the_signal_and_a_checkpoint_scores_alike(tmp_path):
    student = begin(tmp_path, shop_rows(6000))
    holdout = [write_slice(tmp_path, SCHEMA, [shop_rows(3000, seed=1)], index=1)]
    assert student.learn(64).rows == 6000
    labels, scores, *_ = student.score(holdout)
    assert roc_auc_score(labels, scores) > 0.75  # The truth scores 0.775.
    student.trainer.load(student.rows())
    student.trainer.ranker.key_map = student.table.key_map
    np.testing.assert_array_equal(score(student.trainer.ranker, tmp_path, holdout).scores, scores)


def test_a_step_changes_the_rows_of_its_batch_and_no_others(tmp_path):
    student = begin(tmp_path, shop_rows(2000))
    dataset = input_pipeline(SCHEMA).batches(tmp_path, student.slices, student.table.key_map, 16).take(1)
    student.trainer.load(student.rows())
    student.trainer.learn(dataset, Schedule(16, 16))
    for old, new in zip(student.rows(), student.trainer.unload(), strict=True):
        assert set(np.flatnonzero((old != new).any(1))) == set(next(iter(dataset)).inputs.rows.numpy())


def learnt_on(cores, folder, monkeypatch, rows=1025, **sections):
    monkeypatch.setattr("freshrank_models.training.trainer.cores", lambda: cores)
    monkeypatch.setattr("freshrank_models.training.trainer.LEAST_LANE_ROWS", 1)
    student = Student(folder, [write_slice(folder, SCHEMA, [shop_rows(rows)])], make_spec(**sections))
    return student.learn(256), student.rows()


def test_three_lanes_learn_what_one_does_even_from_a_last_batch_of_one_row(tmp_path, monkeypatch):
    (expected, expected_rows), (done, rows) = (learnt_on(cores, tmp_path, monkeypatch) for cores in (1, 3))
    assert (done.rows, done.steps) == (1025, 5)
    assert done.loss == pytest.approx(expected.loss, rel=1e-6)
    np.testing.assert_allclose(rows, expected_rows, rtol=1e-4, atol=1e-5)
    assert not np.array_equal(rows, expected_rows)  # The sums were made in another order.


class Normalised(keras.Layer):
    def __init__(self, labels):
        super().__init__()
        self.deep = keras.Sequential([keras.layers.BatchNormalization(), keras.layers.Dense(labels)])

    def call(self, fields, numbers, training=False):
        return self.deep(keras.ops.sum(fields, 1), training=training)


def test_batch_statistics_do_not_depend_on_the_number_of_cores(tmp_path, monkeypatch):
    model = {"kind": "custom", "network": f"{__name__}:Normalised"}
    np.testing.assert_array_equal(*(learnt_on(cores, tmp_path, monkeypatch, model=model)[1] for cores in (1, 3)))


def test_lanes_give_the_same_bits_each_time(tmp_path, monkeypatch):
    train = {"mixed_precision": True, "dropout": 0.1}
    np.testing.assert_array_equal(*(learnt_on(4, tmp_path, monkeypatch, 8000, train=train)[1] for _ in range(2)))


def test_wild_numbers_leave_the_loss_finite(tmp_path):
    rows = shop_rows(800)
    wild = pa.array(np.resize(np.array([np.nan, np.inf, -np.inf, 1e30, -5, 0, 1e-40], np.float32), 800))
    student = begin(tmp_path, rows.set_column(rows.column_names.index("price"), "price", wild))
    assert student.learn(32).loss < 0.8


def test_divergence_stops_the_pass_early(tmp_path):
    student = begin(tmp_path, shop_rows(2000))
    student.trainer.ranker.bias.assign([math.nan])
    with pytest.raises(PermanentError, match=f"diverged by step {STEPS_BETWEEN_CHECKS}"):
        student.learn(8)


def test_a_row_counts_by_its_weight(tmp_path):
    rows = shop_rows(4000, informative=False)
    weights = np.where(rows["_label_click"].to_numpy(), 7 / 3, 1)
    student = begin(tmp_path, rows.append_column("_weight", pa.array(weights)))
    student.learn(16)
    assert student.score(student.slices).scores.mean() == pytest.approx(0.5, abs=0.05)


def test_a_training_only_feature_is_learnt_from_and_then_held_constant(tmp_path):
    rng = np.random.default_rng(0)
    position = rng.integers(1, 4, 9000)
    clicks = (rng.random(9000) < 0.6 / position**2).astype(np.int8)
    rows = pa.table({"item": ["same"] * 9000, "position": position, "depth": position * 1.5, "_label_click": clicks})
    features = {
        "categorical": ["item", "position"],
        "numeric": ["depth"],
        "training_only": {"position": 1, "depth": 1.5},
    }
    spec = make_spec(features=features)
    slices = [write_slice(tmp_path, Schema.of(spec), [rows])]
    student = Student(tmp_path, slices, spec)
    student.learn(32)
    scores = student.score(slices).scores
    assert (np.ptp(scores), scores.mean()) == (pytest.approx(0, abs=1e-6), pytest.approx(0.6, abs=0.06))


def test_with_a_tenth_of_the_negatives_the_served_mean_is_the_true_rate(tmp_path):
    def rows(count, seed):
        rng = np.random.default_rng(seed)
        user, item = rng.integers(0, 2000, count), rng.integers(0, 100, count)
        chance = 0.02 * (0.25 + 1.5 * item / 99) * (0.5 + user % 2)
        labels = {"_label_click": (rng.random(count) < chance).astype(np.int8)}
        return pa.table({"user": user.astype(str), "item": item.astype(str), **labels})

    spec = make_spec(features={"categorical": ["user", "item"]}, model={}, train={"keep_negatives": 0.1})
    slices, fresh = [write_slice(tmp_path, Schema.of(spec), [rows(600_000, 0)])], rows(50_000, 1)
    student = Student(tmp_path, slices, spec)
    done = student.learn(batch_size_for(70_800))
    export(student.ranker(), fresh.slice(0, 1), tmp_path / "export")
    parts = ({name: part[name].to_numpy(False) for name in ("user", "item")} for part in fresh.to_batches(10_000))
    servable = Servable(tmp_path / "export")
    served = np.concatenate([servable.predict("", raw)["click"] for raw in parts]).mean()
    print(f"served mean {served:.5f} after {done.rows} rows")
    assert (done.rows, served) == (pytest.approx(70_800, rel=0.02), pytest.approx(0.02, rel=0.05))


def test_a_training_only_constant_must_be_a_value_that_the_logs_hold(tmp_path):
    def spec(constant):
        return make_spec(features={"categorical": ["item", "top"], "training_only": {"top": constant}})

    rows = pa.table({"item": ["a"] * 4, "top": [True, False] * 2, "_label_click": [0, 1] * 2})
    slices = [write_slice(tmp_path, Schema.of(spec(True)), [rows])]
    Student(tmp_path, slices, spec(True))
    with pytest.raises(InputError, match="assumes that top is 1, which the logs"):
        Student(tmp_path, slices, spec(1))


def test_a_networks_regulariser_counts(tmp_path):
    student = begin(tmp_path, shop_rows(4000))
    layer = student.trainer.ranker.network.stack.steps[0]
    layer.kernel.regularizer, before = keras.regularizers.L2(10), np.abs(layer.kernel.numpy()).mean()
    student.learn(8)
    assert np.abs(layer.kernel.numpy()).mean() < 0.85 * before
