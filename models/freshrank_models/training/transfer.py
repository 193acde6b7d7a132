"""Copies the dense weights that still mean the same from a model with other features into a new one."""

from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from freshrank.records.schema import Schema
from freshrank_models.networks.building import build_network
from freshrank_models.networks.curves import KNOTS
from freshrank_models.networks.ranker import Ranker
from freshrank_models.training.trainer import Trainer

# What each position along an axis stands for: a feature's name, and which part of that feature.
Meanings = Sequence[tuple[str, Hashable]]


class _Weight(NamedTuple):
    variable: tf.Variable
    axes: dict[int, Meanings] = {}  # those that begin with positions that belong to features


def carry_over(parent: Trainer, child: Trainer, new_features: Collection[str]) -> Trainer:
    """Give the child the parent's weights and Adam's state, as far as they belong to features that both have."""
    _silence_numbers(child.ranker)
    theirs, their_moments, our_moments = dict(_weights(parent.ranker)), _moments(parent), _moments(child)
    for name, ours in _weights(child.ranker):
        if name not in theirs or name[0] in new_features:
            continue
        source = theirs[name]
        here, there = zip(
            *(_shared(ours, source, axis, new_features) for axis in range(ours.variable.shape.rank)), strict=True
        )
        targets = [ours.variable, *our_moments.get(id(ours.variable), ())]
        origins = [source.variable, *their_moments.get(id(source.variable), ())]
        for target, origin in zip(targets, origins, strict=True):
            values = target.numpy()
            values[np.ix_(*here)] = origin.numpy()[np.ix_(*there)]
            target.assign(values)
    child.optimizer.beta_powers.assign(parent.optimizer.beta_powers)
    return child


def _shared(ours: _Weight, theirs: _Weight, axis: int, new_features: Collection[str]) -> tuple[list[int], list[int]]:
    """Return the positions along an axis that mean the same, in our weight and in theirs."""

    def positions(weight: _Weight) -> dict[Hashable, int]:
        own = [None if each[0] in new_features else each for each in weight.axes.get(axis, ())]
        meanings = [*own, *range(weight.variable.shape[axis] - len(own))]
        return {meaning: at for at, meaning in enumerate(meanings) if meaning is not None}

    here, there = positions(ours), positions(theirs)
    return [at for meaning, at in here.items() if meaning in there], [there[each] for each in here if each in there]


def _silence_numbers(ranker: Ranker) -> None:
    """Zero the network's weights for numbers, so that a new one changes no score until it has been learnt.

    A new embedding starts near zero itself, and needs weights that are not.
    """
    first, count = len(_embedded(ranker)), len(_scaled(ranker.schema))
    for variable, axes in _network_weights(ranker):
        values = variable.numpy()
        for axis in axes:
            np.moveaxis(values, axis, 0)[first : first + count] = 0
        variable.assign(values)


def _weights(ranker: Ranker) -> Iterator[tuple[tuple[str, Hashable], _Weight]]:
    """Yield every dense variable under a name. One that belongs to a single feature is named after it."""
    schema = ranker.schema
    yield ("", "bias"), _Weight(ranker.bias)
    yield ("", "slopes"), _Weight(ranker.slopes, {0: _scaled(schema)})
    for name, variable in (("mean", ranker.mean), ("deviation", ranker.deviation), ("informed", ranker.informed)):
        if variable is not None:
            yield ("", name), _Weight(variable, {0: _numbers(schema)})
    if ranker.curves:
        knots = [(name, at) for name in schema.features.numeric for at in range(KNOTS)]
        yield ("", "curves"), _Weight(ranker.curves.heights, {0: knots})
    if ranker.rates:
        yield ("", "rates"), _Weight(ranker.rates.overall)
    for at, (variable, axes) in enumerate(_network_weights(ranker)):
        yield ("", at), _Weight(variable, dict.fromkeys(axes, (*_embedded(ranker), *_scaled(schema))))
    for sequence, attention in zip(schema.sequences, ranker.attentions, strict=False):
        yield (sequence.name, "likeness"), _Weight(attention.likeness)
        yield (sequence.name, "recency"), _Weight(attention.recency)


def _network_weights(ranker: Ranker) -> Iterator[tuple[tf.Variable, list[int]]]:
    """Yield each weight of a built-in network with the axes that face the inputs: those that grow with them."""
    if ranker.network is None:
        return
    narrow: Any = build_network(ranker.model, len(ranker.schema.labels))
    narrow(tf.zeros([1, 0, 1]), tf.zeros([1, len(_embedded(ranker)) + len(_scaled(ranker.schema)) - 1]))
    for own, other in zip(ranker.network.variables, narrow.variables, strict=True):
        yield own.value, np.flatnonzero(np.subtract(own.shape, other.shape)).tolist()


def _moments(trainer: Trainer) -> dict[int, list[tf.Variable]]:
    return dict(zip(map(id, trainer.ranker.dense_trainable), trainer.optimizer.moments, strict=True))


def _embedded(ranker: Ranker) -> Meanings:
    names = [*ranker.schema.field_of, *(sequence.name for sequence in ranker.schema.sequences)]
    return [
        (name, ("vector", at))
        for name in names
        if name not in ranker.schema.wide_only
        for at in range(ranker.model.vector_width)
    ]


def _numbers(schema: Schema) -> Meanings:
    return [(feature.name, at) for feature in schema.dense for at in range(feature.width)]


def _scaled(schema: Schema) -> Meanings:
    """Describe the numbers that the network gets: the raw ones, each feature's missing flag, and the rates."""
    rates = [(own.name, (window, label)) for own in schema.counters for window in own.windows for label in own.labels]
    return [*_numbers(schema), *((feature.name, "missing") for feature in schema.dense), *rates]
