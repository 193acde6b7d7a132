"""Each network against its paper's equations, with every weight set to 1 so that the sums can be checked by hand."""

import math

import numpy as np
import pytest
import tensorflow as tf

from freshrank.errors import InputError
from freshrank.records.schema import Schema
from freshrank.spec import Model
from freshrank_models.networks import Extraction, build_network
from freshrank_models.ranker import Ranker
from tests.builders import make_spec


def with_ones(layer, *inputs):
    layer(*inputs)
    for weight in layer.weights:
        weight.assign(np.ones(weight.shape))
    return layer


def logits(labels=1, **model):
    """For x(0) = [1, 2, 3]: one field with the vector [1, 2], and the number 3."""
    inputs = tf.constant([[[1.0, 2.0]]]), tf.constant([[3.0]])
    return with_ones(build_network(Model(**model), labels), *inputs)(*inputs).numpy()[0].tolist()


def test_wide_deep():
    # Two units of 6 + 1, one of 14 + 1, then 15 + 1.
    assert logits(kind="wide_deep", hidden=[2, 1]) == [16]


def test_dcn():
    # x(1) = x(0) * 6 + 1 + x(0) = [8, 15, 22], and x(2) = x(0) * 45 + 1 + x(1) = [54, 106, 158]. The deep unit is 7.
    assert logits(kind="dcn", hidden=[1], cross_layers=2) == [54 + 106 + 158 + 7 + 1]


def test_dcn_v2_full_rank():
    # x(1) = x(0) * (6 + 1) + x(0) = [8, 16, 24], and x(2) = x(0) * (48 + 1) + x(1) = [57, 114, 171].
    assert logits(kind="dcn_v2", hidden=[1], cross_layers=2) == [57 + 114 + 171 + 7 + 1]


def test_dcn_v2_low_rank():
    # V^T x = [6, 6], U of that is 12 everywhere, so x(1) = x(0) * 13 + x(0) = [14, 28, 42].
    assert logits(kind="dcn_v2", hidden=[1], cross_layers=1, rank=2) == [84 + 7 + 1]


def test_ple():
    # All experts agree, so each gate passes their value on: 7, then 8. The tower gives 9, and the logit is 10.
    assert logits(labels=2, kind="ple", hidden=[1, 1, 1], experts=2) == pytest.approx([10, 10])


def test_a_ple_gate_mixes_its_labels_own_experts_with_the_shared_and_the_shared_gate_mixes_all():
    inputs = [tf.constant([[value]]) for value in (1.0, 4.0, 9.0)]  # label A, label B, shared: experts give 2, 5, 10
    level = with_ones(Extraction(width=1, experts=1, labels=2, last=False), inputs)
    level.gates[0].kernel.assign([[math.log(3), 0]])  # three parts its own to one part shared
    assert [out.numpy().item() for out in level(inputs)] == pytest.approx([(3 * 2 + 10) / 4, (5 + 10) / 2, 17 / 3])


class OneTooMany(tf.keras.layers.Dense):
    def __init__(self, labels):
        super().__init__(labels + 1)

    def call(self, fields, numbers):
        return tf.zeros([len(numbers), self.units])


@pytest.mark.parametrize(
    ("network", "message"),
    [
        ("math:Missing", "has no attribute 'Missing'"),
        ("builtins:dict", "must be a Keras layer"),
        (f"{__name__}:OneTooMany", r"must return \[rows, labels\]"),
    ],
)
def test_a_custom_network_that_breaks_the_contract_is_explained(network, message):
    model = Model(kind="custom", network=network)
    with pytest.raises(InputError, match=message):
        Ranker(Schema.of(make_spec()), model)
