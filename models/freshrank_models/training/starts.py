"""Creates the model that a run starts from: a new one, or its parent, rearranged for new keys and new features."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf
from numpy.typing import NDArray

from freshrank.errors import InputError
from freshrank.evaluation.results import label_rate
from freshrank.features.keys import value_keys
from freshrank.records.key_counts import KeyCounts, merge_counts
from freshrank.records.manifest import Moments, Records, Slice
from freshrank.records.schema import Schema
from freshrank.records.shards import mean_and_deviation
from freshrank.spec import Spec
from freshrank_models.distributed.workers import WorkerGroup
from freshrank_models.embedding.sharding import admit, own_counts
from freshrank_models.embedding.table import DiskTable, KeyMap, RowNumbers, Rows
from freshrank_models.layers import KNOTS
from freshrank_models.networks import build_network
from freshrank_models.ranker import Ranker
from freshrank_models.training import checkpoint
from freshrank_models.training.trainer import Trainer

INITIAL_SPREAD = 0.01
NO_FIELD = -1
# What each position along an axis stands for: a feature's name, and which part of that feature.
Meanings = Sequence[tuple[str, Hashable]]
# The axes of a weight that begin with positions that belong to features.
Axes = dict[int, Meanings]


def start(
    folder: Path,
    records: Records,
    slices: Sequence[Slice],
    spec: Spec,
    parent: Path | None = None,
    workers: WorkerGroup = WorkerGroup(),
    new_features: Collection[str] = (),
) -> tuple[Trainer, DiskTable]:
    """Write this worker's share of the starting table and of the key counts into `folder`.

    `parent` is a checkpoint to copy from, and is only read. It lacks the `new_features`, or means other things by them.
    """
    schema, fresh = Schema.of(spec), own_counts(records, slices, workers)
    if parent is None:
        key_map, counts = admit(schema.fields, merge_counts(fresh), spec.table, workers)
        trainer, table = cold(folder, key_map, slices, spec, workers)
    else:
        trainer, parent_table = checkpoint.resume(parent, spec.train, workers)
        before, gains = trainer.ranker.schema, trainer.ranker.field_gains
        inherited = checkpoint.load_counts(parent, workers)
        inherited = replace(inherited, fields=_fields_in(schema, before, new_features)[inherited.fields])
        inherited = inherited.only(inherited.fields != NO_FIELD)
        key_map, counts = admit(schema.fields, merge_counts(chain([inherited], fresh)), spec.table, workers)
        if new_features or before.model_dump_json() != schema.model_dump_json():
            trainer = carry_over(trainer, untrained(slices, spec, workers), new_features)
        table = _rearranged(
            folder, key_map, counts, trainer, parent_table, _fields_in(before, schema, new_features), gains
        )
    _require_constants(schema, key_map, workers)
    _note_history(trainer.ranker, slices, new_features if parent else [feature.name for feature in schema.all])
    counts.write(folder / checkpoint.COUNTS)
    return trainer, table


def cold(
    folder: Path, key_map: KeyMap, slices: Sequence[Slice], spec: Spec, workers: WorkerGroup = WorkerGroup()
) -> tuple[Trainer, DiskTable]:
    trainer, bits = untrained(slices, spec, workers), np.random.PCG64(spec.train.seed)
    width = trainer.ranker.row_width
    # Skip the earlier workers' draws, two to a step, so that a row starts the same however the table is shared.
    steps, odd = divmod(int(workers.each([len(key_map.keys)])[: workers.rank].sum()) * width, 2)
    rng = np.random.Generator(bits.advance(steps))
    rng.random(odd, np.float32)
    return trainer, DiskTable.create(folder, key_map, width, lambda rows: _new_rows(trainer, len(rows), rng))


def untrained(slices: Sequence[Slice], spec: Spec, workers: WorkerGroup = WorkerGroup()) -> Trainer:
    """Create a model whose bias makes it score every row at about the label's base rate."""
    ranker = Ranker(Schema.of(spec), spec.model, spec.train)
    if shards := [shard for part in slices for shard in part.shards]:
        rates = np.array([label_rate(slices, label) for label in range(len(spec.labels))])
        mean, deviation = mean_and_deviation(Moments.merge(shard.moments for shard in shards))
        for feature in (*ranker.schema.counters, *ranker.schema.sequences):
            # These fill up as days pass, so their spread on the first days says little.
            numbers = slice(start := ranker.schema.number_starts[feature.name], start + feature.width)
            deviation[numbers] = np.maximum(deviation[numbers], 1)
        if ranker.rates:
            ranker.rates.overall.assign(rates.astype(np.float32))
            ranker.slopes[-ranker.rates.count :].assign(ranker.rates.starting_slopes)
        ranker.mean.assign(mean)
        ranker.deviation.assign(deviation)
        ranker.bias.assign([label.logit(rate) for label, rate in zip(ranker.labels, rates, strict=True)])
    return Trainer(ranker, spec.train, workers)


def _new_rows(trainer: Trainer, count: int, rng: np.random.Generator) -> Rows:
    values = rng.random((count, trainer.ranker.row_width), np.float32)
    values -= 0.5
    values *= 2 * INITIAL_SPREAD
    values[:, trainer.ranker.architecture.vector_width :] = 0
    return Rows(values, np.broadcast_to(trainer.optimizer.initial_accumulators, values.shape))


def _fields_in(target: Schema, source: Schema, without: Collection[str]) -> NDArray[np.int32]:
    """Give each of the source's fields its number in the target."""
    known = {name: field for name, field in target.field_of.items() if name not in without}
    return np.array([known.get(name, NO_FIELD) for name in source.field_of], np.int32)


def _note_history(ranker: Ranker, slices: Sequence[Slice], new_features: Collection[str]) -> None:
    """A first day has no history to learn from, so its model must not use the snapshot that it is served with."""
    if ranker.informed is None or not slices:
        return
    moments, informed = (
        Moments.merge(shard.moments for part in slices for shard in part.shards),
        ranker.informed.numpy(),
    )
    for feature in ranker.schema.from_history:
        numbers = slice(start := ranker.schema.number_starts[feature.name], start + feature.width)
        informed[numbers] = any(moments.total[numbers]) or (informed[start] and feature.name not in new_features)
    ranker.informed.assign(informed)


def _require_constants(schema: Schema, key_map: KeyMap, workers: WorkerGroup) -> None:
    for column, constant in schema.features.training_only.items():
        key = value_keys(column, pa.array([str(constant)]))
        if column in schema.field_of and not workers.each([key in key_map.keys]).any():
            raise InputError(
                f"features.training_only assumes that {column} is {constant!r}, which the logs hardly ever or never "
                "hold. Give a value that they do."
            )


def _rearranged(
    folder: Path,
    key_map: KeyMap,
    counts: KeyCounts,
    trainer: Trainer,
    parent_table: DiskTable,
    former: NDArray[np.int32],
    gains: NDArray[np.float32],
) -> DiskTable:
    """Copy the parent's table into the new key order. A new key starts from its fallback row, so its score holds.

    `former` has each field's number in the parent, and `gains` what the parent multiplies each one's wide weights by.
    """
    of_keys = counts.fields[np.searchsorted(counts.keys, key_map.keys)]
    new_fields = np.concatenate([np.arange(key_map.fields), of_keys], dtype=np.int32)
    fields = former[new_fields]
    sources = np.append(former, parent_table.key_map.find(key_map.keys, fields[key_map.fields :]))
    rng = np.random.default_rng(trainer.optimizer.train.seed)
    wide = slice(trainer.ranker.architecture.vector_width, None)

    def fill(rows: RowNumbers) -> Rows:
        kept = fields[rows] != NO_FIELD
        copied = parent_table.read(sources[rows[kept]])
        growth = (gains[fields[rows[kept]]] / trainer.ranker.field_gains[new_fields[rows[kept]]])[:, None]
        copied.values[:, wide] *= growth
        copied.accumulators[:, wide] /= growth**2
        is_new = (sources[rows[kept]] < parent_table.key_map.fields) & (rows[kept] >= key_map.fields)
        copied.accumulators[is_new] = trainer.optimizer.initial_accumulators
        if kept.all():
            return copied
        whole = Rows(*map(np.copy, _new_rows(trainer, len(rows), rng)))
        whole.values[kept], whole.accumulators[kept] = copied
        return whole

    return DiskTable.create(folder, key_map, trainer.ranker.row_width, fill)


def carry_over(parent: Trainer, child: Trainer, new_features: Collection[str]) -> Trainer:
    """Give the child the parent's weights and Adam's state, as far as they belong to features that both have."""
    child_axes, parent_axes, parent_weights = (
        _feature_axes(child.ranker),
        _feature_axes(parent.ranker),
        parent.ranker.weights,
    )
    redefined = {f"attention/{feature}" for feature in new_features}
    for name, weight in child.ranker.weights.items():
        if name.startswith("network/"):
            _silence_numbers(child.ranker, weight, child_axes[name])
        if name not in parent_weights or name.rpartition("/")[0] in redefined:
            continue
        source = parent_weights[name]
        here = _positions(weight, child_axes.get(name, {}), new_features)
        there = _positions(source, parent_axes.get(name, {}), new_features)
        shared = [[meaning for meaning in new if meaning in old] for new, old in zip(here, there, strict=True)]
        into, out_of = (
            np.ix_(*([axis[meaning] for meaning in meanings] for axis, meanings in zip(axes, shared, strict=True)))
            for axes in (here, there)
        )
        targets = [weight, *child.optimizer.moments.get(name, ())]
        for target, origin in zip(targets, [source, *parent.optimizer.moments.get(name, ())], strict=True):
            values = target.numpy()
            values[into] = origin.numpy()[out_of]
            target.assign(values)
    child.optimizer.beta_powers.assign(parent.optimizer.beta_powers)
    return child


def _positions(weight: tf.Variable, axes: Axes, new_features: Collection[str]) -> list[dict[Hashable, int]]:
    """For each axis, map the meanings to their positions. Those after the features' are told apart by their order."""
    positions = []
    for axis, length in enumerate(weight.shape):
        of_features = [None if meaning[0] in new_features else meaning for meaning in axes.get(axis, ())]
        meanings: list[Hashable] = [*of_features, *range(length - len(of_features))]
        positions.append({meaning: at for at, meaning in enumerate(meanings) if meaning is not None})
    return positions


def _silence_numbers(ranker: Ranker, weight: tf.Variable, axes: Axes) -> None:
    """Zero a network's weights for numbers, so that a new one changes no score until it has been learnt.

    A new embedding starts near zero itself, and needs weights that are not.
    """
    values, first = weight.numpy(), len(_embedded(ranker))
    for axis, meanings in axes.items():
        np.moveaxis(values, axis, 0)[first : len(meanings)] = 0
    weight.assign(values)


def _feature_axes(ranker: Ranker) -> dict[str, Axes]:
    """For the weights that grow with the features, say which axes do, and what each position along them stands for."""
    schema, knots = ranker.schema, [(name, at) for name in ranker.schema.features.numeric for at in range(KNOTS)]
    axes: dict[str, Axes] = {"slopes": {0: meanings_of_scaled(schema)}, "curves/heights": {0: knots}}
    axes |= {name: {0: _numbers(schema)} for name in ("mean", "deviation", "informed")}
    if ranker.network is not None:
        # The axes that face the inputs are those that are shorter in a network with one input less.
        inputs = (*_embedded(ranker), *meanings_of_scaled(schema))
        narrow: Any = build_network(ranker.architecture, len(schema.labels))
        narrow(tf.zeros([1, 0, 1]), tf.zeros([1, len(inputs) - 1]))
        of_network = {name: weight for name, weight in ranker.weights.items() if name.startswith("network/")}
        for (name, weight), narrower in zip(of_network.items(), narrow.variables, strict=True):
            axes[name] = dict.fromkeys(np.flatnonzero(np.subtract(weight.shape, narrower.shape)).tolist(), inputs)
    return axes


def _embedded(ranker: Ranker) -> Meanings:
    names = [*ranker.schema.field_of, *(sequence.name for sequence in ranker.schema.sequences)]
    return [
        (name, ("vector", at))
        for name in names
        if name not in ranker.schema.wide_only
        for at in range(ranker.architecture.vector_width)
    ]


def _numbers(schema: Schema) -> Meanings:
    return [(feature.name, at) for feature in schema.dense for at in range(feature.width)]


def meanings_of_scaled(schema: Schema) -> Meanings:
    """Describe the numbers that the network gets: the raw ones, each feature's missing flag, and the rates."""
    rates = [
        (counter.name, (window, label))
        for counter in schema.counters
        for window in counter.windows
        for label in counter.labels
    ]
    return [*_numbers(schema), *((feature.name, "missing") for feature in schema.dense), *rates]
