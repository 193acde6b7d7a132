"""Weights are found by name, and the loss, the outputs and the metrics come from the labels."""

import json
import math
from dataclasses import dataclass

import keras
import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf

from freshrank.errors import DamagedError, NewerFormatError
from freshrank.evaluation.scoreboard import scoreboard
from freshrank.labels import UNKNOWN_LABEL
from freshrank.labels.kinds import Binary, Label, LoggedLabel, row_losses
from freshrank.labels.metrics import Metric
from freshrank.records.schema import Schema
from freshrank.spec import Model
from freshrank_jobs.server.servable import Servable
from freshrank_models.export import export, load_export
from freshrank_models.networks import Stack
from freshrank_models.ranker import Ranker
from freshrank_models.training import checkpoint
from tests.builders import Student, make_spec, shop_rows, with_column, write_slice
from tests.models.variables import arrays

SPEC = make_spec()


class Grown(Ranker):
    """A later ranker, with a tower before all other weights and a head after them."""

    def __init__(self, *arguments):
        self.tower = Stack([8], 1)  # Its weights have the shapes of the network's.
        self.tower(tf.zeros([1, 14]))
        super().__init__(*arguments)
        self.head = tf.Variable([0.5])


@pytest.fixture(scope="module")
def student(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    student = Student(folder, [write_slice(folder, Schema.of(SPEC), [shop_rows(500)])], SPEC)
    student.learn(32)
    return student


def test_weights_are_named_by_their_attributes_however_many_models_came_before():
    layers = [f"network/stack/steps/{at}/{name}" for at in (0, 1) for name in ("kernel", "bias")]
    for _ in range(2):
        ranker = Ranker(Schema.of(SPEC), SPEC.model)
        assert list(ranker.trainable_weights) == ["bias", "slopes", *layers, "curves/heights"]
        assert ranker.weights.keys() - ranker.trainable_weights.keys() == {"mean", "deviation"}


class Tangled(keras.Layer):
    def __init__(self, labels):
        super().__init__()
        self.shared = keras.layers.Dense(labels)
        self.again, self.by_name = [self.shared], {"a.b": keras.Sequential([keras.layers.Dropout(0.5)])}
        self._private = keras.layers.Dense(labels, trainable=False)

    def call(self, fields, numbers):
        return self.shared(self.by_name["a.b"](numbers)) + self._private(numbers)


def test_each_variable_of_a_custom_network_has_one_name():
    ranker = Ranker(Schema.of(SPEC), Model(kind="custom", network=f"{__name__}:Tangled"))
    named = [weight for name, weight in ranker.weights.items() if name.startswith("network/")]
    assert list(map(id, named)) == [id(variable.value) for variable in ranker.network.variables]
    trained = [name for name in ranker.trainable_weights if name.startswith("network/")]
    assert trained == ["network/shared/kernel", "network/shared/bias"]


def test_a_new_tower_and_a_new_head_leave_the_stored_weights_and_adams_state_where_they_were(student, monkeypatch):
    folder = student.saved()
    monkeypatch.setattr(checkpoint, "Ranker", Grown)
    grown, _ = checkpoint.resume(folder)
    weights, adam = arrays(grown.ranker.weights), arrays(grown.optimizer.adam_state)
    assert next(iter(weights)) == "tower/steps/0/kernel"
    for before, after in ((student.trainer.ranker.weights, weights), (student.trainer.optimizer.adam_state, adam)):
        np.testing.assert_equal({name: after[name] for name in before}, arrays(before))
    assert adam["second/network/stack/steps/0/kernel"].any()
    assert not adam["second/tower/steps/0/kernel"].any()
    assert weights["head"] == [0.5]


def test_an_export_gives_its_weights_back_by_name_to_a_ranker_that_has_grown(student, tmp_path, monkeypatch):
    export(ranker := student.ranker(), shop_rows(2), tmp_path / "export")
    monkeypatch.setattr("freshrank_models.export.Ranker", Grown)
    weights = arrays(load_export(tmp_path / "export", ranker.schema, SPEC.model).weights)
    np.testing.assert_equal({name: weights[name] for name in ranker.weights}, arrays(ranker.weights))


def test_a_stored_weight_that_the_model_lacks_is_named_and_not_dropped(student):
    folder = student.saved()
    np.savez(folder / "dense.npz", **arrays(student.trainer.ranker.weights), gone=np.ones(1))
    with pytest.raises(DamagedError, match="no weight named gone"):
        checkpoint.load(folder)


def test_a_layer_that_a_custom_network_has_gained_is_trained_before_it_scores(tmp_path, documented_network):
    spec = make_spec(model={"kind": "custom", "network": "documented_network:DeepFM"})
    custom = Student(tmp_path, [write_slice(tmp_path, Schema.of(spec), [shop_rows(64)])], spec)
    stored = arrays(custom.trainer.ranker.weights)
    del stored[max(name for name in stored if name.startswith("network/"))]
    np.savez((folder := custom.saved()) / "dense.npz", **stored)
    with pytest.raises(DamagedError, match="was not trained"):
        checkpoint.load(folder)
    assert checkpoint.resume(folder)[0].ranker.weights.keys() > stored.keys()


def test_a_checkpoint_of_a_later_format_is_refused(student):
    path = student.saved() / "model.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 3}))
    with pytest.raises(NewerFormatError, match="reads up to format 2"):
        checkpoint.load(path.parent)


def test_a_rows_loss_is_its_weight_times_the_log_losses_of_the_labels_that_it_has():
    logits = tf.constant([[0.0, math.log(3)], [math.log(3), 100.0]])  # chances of 1/2 and 3/4, and of 3/4 and 1
    values = tf.constant([[1.0, 0.0], [1.0, UNKNOWN_LABEL]])
    losses = row_losses([Binary("a"), Binary("b")], logits, values, tf.constant([1.0, 10.0]), tf)
    np.testing.assert_allclose(losses, [math.log(2) + math.log(4 / 3), 10 * math.log(4)], rtol=1e-6)


@dataclass(frozen=True)
class Count(Label):
    metrics = {"mean": Metric(mean="s"), "squared_error": Metric(mean="(y - s) ** 2")}

    def from_logs(self, logged):
        return LoggedLabel(logged.to_numpy(), *np.zeros((2, len(logged)), bool))

    def loss(self, logits, values, tf):
        return tf.exp(logits) - values * logits

    def output(self, logits, tf):
        return tf.exp(logits)

    def logit(self, outputs):
        return np.log(outputs)


def test_a_new_kind_of_label_is_one_class_that_is_learnt_served_and_measured(tmp_path, monkeypatch):
    monkeypatch.setattr("freshrank_models.model.labels_named", lambda names: list(map(Count, names)))
    spec, rows = make_spec(features={"categorical": ["item"]}, model={"kind": "wide"}), shop_rows(4000)
    rows = with_column(rows, "_label_click", np.where(rows["item"].cast(pa.int8()).to_numpy() % 2, 1, 5))
    student = Student(tmp_path, [write_slice(tmp_path, Schema.of(spec), [rows])], spec)
    student.learn(32, epochs=3)
    export(student.ranker(), rows.slice(0, 1), tmp_path / "export")
    served = Servable(tmp_path / "export").predict("", {"item": np.array(["1", "2"], object)})["click"]
    assert served == pytest.approx([1, 5], rel=0.1)
    with scoreboard(labels=[Count("click")]) as board:
        board.add("", [student.score(student.slices)])
        scores = board.measure(0)[""][0]
    assert scores["mean"] == pytest.approx(3, rel=0.05)
    assert scores["squared_error"] < 0.3**2
    assert math.isnan(scores.auc)
