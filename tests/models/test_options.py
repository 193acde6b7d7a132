"""The spec's keys for training."""

from functools import cache

import numpy as np
import pyarrow as pa
import pytest
from sklearn.metrics import roc_auc_score

from freshrank.records.schema import Schema
from freshrank_models.training.epochs import search_epochs, split_for_search
from freshrank_models.training.passes import Limits
from freshrank_models.training.trainer import Schedule
from tests.builders import Student, described_day, make_spec, shop_rows, write_slice


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Gives the starting and the final table, and the same of the first layer."""
    folder = tmp_path_factory.mktemp("options")
    slices = [write_slice(folder, Schema.of(make_spec()), [shop_rows(1000)])]

    @cache
    def train(compiled=False, **keys):
        student = Student(folder, slices, make_spec(train=keys), compiled=compiled)
        kernel = student.trainer.ranker.weights["network/stack/steps/0/kernel"]
        table, layer = student.rows().values, kernel.numpy()
        student.learn(50)
        return table, student.rows().values, layer, kernel.numpy()

    return train


def test_each_rate_sets_how_far_its_own_weights_move(trained):
    def moved(**keys):
        first, last, first_layer, last_layer = trained(**keys)
        return np.array([np.abs(last - first).mean(), np.abs(last_layer - first_layer).mean()])

    assert moved(embedding_rate=0.0005)[0] < moved()[0] / 30
    assert moved(learning_rate=0.00001) / moved() == pytest.approx([1, 0.01], rel=0.5)


def test_weight_decay_shrinks_the_table_and_the_network(trained):
    for at in (1, 3):
        assert np.abs(trained(weight_decay=8)[at]).mean() < 0.96 * np.abs(trained()[at]).mean()


def test_the_seed_decides_the_start_and_dropout_changes_only_the_learning(trained):
    assert not np.allclose(trained(seed=1)[0], trained()[0])
    assert not np.allclose(trained(seed=1)[2], trained()[2])
    assert (trained(dropout=0.5)[0] == trained()[0]).all()
    assert not np.allclose(trained(dropout=0.5)[1], trained()[1], atol=1e-3)
    assert (trained(dropout=0.5, seed=0)[1] == trained(dropout=0.5)[1]).all()
    assert not np.allclose(trained(True, dropout=0.5, weight_decay=0.01)[1], trained()[1], atol=1e-3)


def test_each_epoch_slows_down_towards_its_end():
    scales = [Schedule(1, 1000, epochs=2).rate_scale(rows) for rows in (0, 990, 1000, 1990, 2100)]
    assert scales == pytest.approx([1, 0.1, 1, 0.1, 0.1])


@pytest.mark.parametrize(
    ("rows", "positives", "held"), [(2000, 400, 2), (2000, 50, 4), (2000, 20, 0), (150_000, 9000, 0)]
)
def test_only_a_run_that_is_small_and_has_enough_of_each_class_holds_rows_back(rows, positives, held):
    split = split_for_search(described_day("2026-03-10", 20, rows, positives).slices)
    assert (len(split[1]) if split else 0) == held


@pytest.mark.parametrize(("signal", "several"), [("product", True), ("none", False)])
def test_more_epochs_are_chosen_only_where_they_help_on_held_back_rows(tmp_path, signal, several):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(2, 8000)).astype(np.float32)
    clicked = rng.random(8000) < 1 / (1 + np.exp(-3 * x * y * (signal == "product")))
    rows = pa.table({"user": rng.integers(0, 20 if several else 2000, 8000), "x": x, "y": y, "_label_click": clicked})
    spec = make_spec(features={"categorical": ["user"], "numeric": ["x", "y"]})
    slices = [write_slice(tmp_path, Schema.of(spec), [rows.slice(at * 1000, 1000)], index=at) for at in range(8)]
    student = Student(tmp_path, (split := split_for_search(slices))[0], spec)
    count, losses = search_epochs(student.trainer, student.table, tmp_path, split, 32, Limits(1 << 30))
    assert (count > 1) is several
    assert losses[:count] == sorted(losses[:count], reverse=True)


def test_a_wave_in_one_number_is_learnt_in_one_epoch_even_without_a_network(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, 10_000).astype(np.float32)
    chance = 0.5 + 0.4 * np.cos(5 * x)
    spec = make_spec(features={"numeric": ["x"]}, model={"kind": "wide"})
    slices = [write_slice(tmp_path, Schema.of(spec), [pa.table({"x": x, "_label_click": rng.random(10_000) < chance})])]
    student = Student(tmp_path, slices, spec)
    student.learn(32)
    scored = student.score(slices)
    assert roc_auc_score(scored.labels, scored.scores) > roc_auc_score(scored.labels, chance) - 0.01
