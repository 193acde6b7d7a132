import math

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
from sklearn.metrics import roc_auc_score

from freshrank.errors import PermanentError
from freshrank.records.schema import Schema
from freshrank.spec import Features, Model
from freshrank_models import checkpoint, passes
from freshrank_models.batch import Inputs
from freshrank_models.input_pipeline import batches
from freshrank_models.key_map import KeyMap
from freshrank_models.ranker import Ranker
from freshrank_models.trainer import STEPS_BETWEEN_CHECKS, Trainer
from tests.builders import make_spec, shop_rows, write_slice

SPEC = make_spec()
SCHEMA = Schema.of(SPEC)


def start(folder, rows):
    slices = [write_slice(folder, SCHEMA, [rows])]
    return Trainer(passes.new_ranker(folder, slices, SCHEMA, SPEC.model)), slices


def test_the_logit_is_the_wide_sum_plus_the_deep_output():
    schema = Schema(features=Features(categorical=["a"], multi={"b": {}}, numeric=["x"]), labels=["y"])
    table = np.array([[2, 10], [3, 100]], np.float32)  # a vector of one number, then the wide weight
    ranker = Ranker(schema, Model(embedding_dim=1, hidden=[1]), KeyMap(2, np.empty(0, np.int64)), table)
    for weight in ranker.dense_trainable:
        weight.assign(tf.ones_like(weight))
    inputs = Inputs(*map(tf.constant, ([0, 1], [[0]], [1, 1, 1, 1], [[4]], [[math.e - 1]])))
    # The list of four pools to twice its item, and x scales to 1.
    wide, deep = 10 + 200 + 1 + 1, (2 + 6 + 1 + 1) + 1
    assert ranker.logits(inputs, *ranker.look_up(inputs.rows), False).numpy().item() == pytest.approx(wide + deep)


def test_one_pass_finds_the_signal_and_a_checkpoint_scores_alike(tmp_path):
    trainer, slices = start(tmp_path, shop_rows(6000))
    holdout = [write_slice(tmp_path, SCHEMA, [shop_rows(3000, seed=1)], index=1)]
    assert passes.learn(trainer, tmp_path, slices, 64).rows == 6000
    labels, scores = passes.score(trainer.ranker, tmp_path, holdout)
    assert roc_auc_score(labels, scores) > 0.75  # The truth scores 0.775.
    checkpoint.save(trainer.ranker, tmp_path)
    np.testing.assert_array_equal(passes.score(checkpoint.load(tmp_path), tmp_path, holdout)[1], scores)


def test_a_step_changes_the_rows_of_its_batch_and_no_others(tmp_path):
    trainer, slices = start(tmp_path, shop_rows(2000))
    dataset = batches(tmp_path, slices, SCHEMA, trainer.ranker.key_map, 16).take(1)
    before = [variable.numpy().copy() for variable in (trainer.ranker.table, trainer.accumulators)]
    trainer.learn(dataset)
    for old, new in zip(before, (trainer.ranker.table, trainer.accumulators), strict=True):
        assert set(np.flatnonzero((old != new.numpy()).any(1))) == set(next(iter(dataset)).inputs.rows.numpy())


def test_wild_numbers_leave_the_loss_finite(tmp_path):
    rows = shop_rows(800)
    wild = pa.array(np.resize(np.array([np.nan, np.inf, -np.inf, 1e30, -5, 0, 1e-40], np.float32), 800))
    trainer, slices = start(tmp_path, rows.set_column(rows.column_names.index("price"), "price", wild))
    assert passes.learn(trainer, tmp_path, slices, 32).loss < 0.8


def test_divergence_stops_the_pass_early(tmp_path):
    trainer, slices = start(tmp_path, shop_rows(2000))
    trainer.ranker.bias.assign([math.nan])
    with pytest.raises(PermanentError, match=f"diverged by step {STEPS_BETWEEN_CHECKS}"):
        passes.learn(trainer, tmp_path, slices, 8)
