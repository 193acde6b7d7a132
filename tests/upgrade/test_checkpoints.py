"""Checkpoints and exports that each release's own code made, whose weights are stored by position."""

import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from freshrank.records.manifest import Slice
from freshrank.records.schema import Schema
from freshrank.spec import Spec
from freshrank_models.export import load_export
from freshrank_models.inputs.pipeline import InputPipeline
from freshrank_models.ranker import Ranker
from freshrank_models.scorer import score
from freshrank_models.training import checkpoint
from freshrank_models.training.passes import Limits
from freshrank_models.training.trainer import learn

pytestmark = pytest.mark.state
KINDS = ["wide", "wide_deep", "dcn", "dcn_v2", "ple", "custom"]
NETWORK = """
import keras
from keras import Sequential, layers

class Steady(keras.Layer):
    def __init__(self, labels):
        super().__init__()
        self.deep = Sequential([layers.Dense(4), layers.BatchNormalization(), layers.Dropout(0.1), layers.Dense(4)])
        self._out = layers.Dense(labels)

    def call(self, fields, numbers, training=False):
        return self._out(self.deep(keras.ops.concatenate([keras.ops.sum(fields, 1), numbers], 1), training=training))
"""


class WithHead(Ranker):
    def __init__(self, *arguments):
        self.head = tf.Variable([0.5, 0.5])
        super().__init__(*arguments)


@pytest.fixture(scope="module", params=["released_python", "second_release_python"])
def made(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    (folder / "steady_network.py").write_text(NETWORK)
    request.getfixturevalue(request.param)(Path(__file__).with_name("make_checkpoints.py"), folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        yield folder


def described(records):
    spec = Spec.model_validate_json((records / "spec.json").read_text())
    return spec, [Slice.model_validate_json((records / "slice.json").read_text())]


def assert_scores(ranker, records, name="scores.npy"):
    scores = score(ranker, records, described(records)[1]).scores
    np.testing.assert_allclose(scores, np.load(records / name), atol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_it_scores_as_it_did_even_in_a_ranker_with_a_new_head(made, kind, monkeypatch):
    assert json.loads((made / kind / "checkpoint/model.json").read_text())["format"] == 1
    monkeypatch.setattr(checkpoint, "Ranker", WithHead)
    assert_scores(checkpoint.load(made / kind / "checkpoint"), made / kind)


@pytest.fixture
def released_draws(monkeypatch):
    """Hide the same ids as the releases did. They drew them with a hash that XLA lacks."""

    def draw(row_ids, seed, choices):
        hashes = tf.bitcast(tf.fingerprint(tf.stack([row_ids, tf.ones_like(row_ids) * (0x5EED0 + seed)], 1)), tf.int64)
        return tf.ensure_shape(tf.cast(hashes % choices, tf.int32), [None])

    monkeypatch.setattr("freshrank_models.inputs.sampling._draw", draw)
    monkeypatch.setattr("freshrank_models.training.trainer.input_pipeline", partial(InputPipeline, breakdowns=None))


@pytest.mark.parametrize("kind", KINDS)
def test_training_goes_on_as_it_did_and_is_stored_by_name(made, kind, tmp_path, released_draws):
    (spec, slices), folder = described(made / kind), shutil.copytree(made / kind / "checkpoint", tmp_path / "copy")
    trainer, table = checkpoint.resume(folder, spec.train.model_copy(update={"mixed_precision": False}))
    if not trainer.ranker.curves.heights.numpy().any():  # The first release had no curves to learn.
        del trainer.optimizer.weights["curves/heights"]
    learn(trainer, table, made / kind, slices, batch_size=32, limits=Limits(1 << 30))
    checkpoint.save(trainer, folder)
    assert json.loads((folder / "model.json").read_text())["format"] == 2
    assert "first/slopes" in np.load(folder / "adam.npz")
    assert_scores(checkpoint.load(folder), made / kind, "later_scores.npy")


def test_an_export_stands_in_for_its_checkpoint(made):
    spec, _ = described(made / "ple")
    assert_scores(load_export(made / "ple/export", Schema.of(spec), spec.model), made / "ple")
