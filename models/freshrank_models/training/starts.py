"""Creates the model that a run starts from: a new one, or its parent with the table rearranged for new keys."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa

from freshrank.errors import InputError
from freshrank.features.keys import value_keys
from freshrank.records.key_counts import KeyCounts, merge_counts
from freshrank.records.manifest import Records, Slice
from freshrank.records.moments import Moments
from freshrank.records.schema import Schema
from freshrank.spec import Spec
from freshrank_models.distributed.workers import WorkerGroup
from freshrank_models.embedding.admission import admit
from freshrank_models.embedding.disk_table import DiskTable, RowNumbers, Rows
from freshrank_models.embedding.key_map import KeyMap
from freshrank_models.embedding.sharding import own_counts
from freshrank_models.networks.ranker import SEED, Ranker
from freshrank_models.training import checkpoint
from freshrank_models.training.trainer import Trainer

INITIAL_SPREAD = 0.01


def start(
    folder: Path,
    records: Records,
    slices: Sequence[Slice],
    spec: Spec,
    parent: Path | None = None,
    workers: WorkerGroup = WorkerGroup(),
) -> tuple[Trainer, DiskTable]:
    """Write this worker's share of the starting table and of the key counts into `folder`.

    `parent` is a checkpoint to copy from, and is only read.
    """
    inherited = [checkpoint.load_counts(parent, workers)] if parent else []
    fresh = own_counts(records, slices, workers)
    key_map, counts = admit(Schema.of(spec).fields, merge_counts(chain(inherited, fresh)), spec.table, workers)
    _require_constants(Schema.of(spec), key_map, workers)
    if parent:
        trainer, theirs = checkpoint.resume(parent, spec.train.mixed_precision, workers)
        begun = trainer, _rearranged(folder, key_map, counts, trainer, theirs)
    else:
        begun = cold(folder, key_map, slices, spec, workers)
    _note_history(begun[0].ranker, slices, is_cold=parent is None)
    counts.write(folder / checkpoint.COUNTS)
    return begun


def cold(
    folder: Path, key_map: KeyMap, slices: Sequence[Slice], spec: Spec, workers: WorkerGroup = WorkerGroup()
) -> tuple[Trainer, DiskTable]:
    """Create an untrained model, whose bias makes it score every row at about the label's base rate."""
    shards = [shard for part in slices for shard in part.shards]
    rates = (np.sum([shard.positives for shard in shards], 0) + 0.5) / (sum(shard.rows for shard in shards) + 1)
    mean, deviation = Moments.merge(shard.moments for shard in shards).mean_and_deviation()
    ranker = Ranker(Schema.of(spec), spec.model, spec.train.mixed_precision)
    for feature in (*ranker.schema.counters, *ranker.schema.sequences):
        # These fill up as days pass, so their spread on the first days says little.
        own = slice(start := ranker.schema.number_starts[feature.name], start + feature.width)
        deviation[own] = np.maximum(deviation[own], 1)
    if ranker.rates:
        ranker.rates.overall.assign(rates.astype(np.float32))
        ranker.slopes[-ranker.rates.count :].assign(ranker.rates.starting_slopes)
    ranker.mean.assign(mean)
    ranker.deviation.assign(deviation)
    ranker.bias.assign(np.log(rates / (1 - rates)).astype(np.float32))
    trainer, bits = Trainer(ranker, workers), np.random.PCG64(SEED)
    # Skip the earlier workers' draws, two to a step, so that a row starts the same however the table is shared.
    steps, odd = divmod(int(workers.each([len(key_map.keys)])[: workers.rank].sum()) * ranker.row_width, 2)
    rng = np.random.Generator(bits.advance(steps))
    rng.random(odd, np.float32)

    def fill(rows: RowNumbers) -> Rows:
        values = rng.random((len(rows), ranker.row_width), np.float32)
        values -= 0.5
        values *= 2 * INITIAL_SPREAD
        values[:, spec.model.vector_width :] = 0
        return Rows(values, np.broadcast_to(trainer.optimizer.initial_accumulators, values.shape))

    return trainer, DiskTable.create(folder, key_map, ranker.row_width, fill)


def _note_history(ranker: Ranker, slices: Sequence[Slice], is_cold: bool) -> None:
    """A first day has no history to learn from, so its model must not use the snapshot that it is served with."""
    if ranker.informed is None or not slices:
        return
    moments, informed = (
        Moments.merge(shard.moments for part in slices for shard in part.shards),
        ranker.informed.numpy(),
    )
    for feature in ranker.schema.remembered:
        own = slice(start := ranker.schema.number_starts[feature.name], start + feature.width)
        informed[own] = any(moments.total[own]) or (informed[start] and not is_cold)
    ranker.informed.assign(informed)


def _require_constants(schema: Schema, key_map: KeyMap, workers: WorkerGroup) -> None:
    for column, constant in schema.features.training_only.items():
        key = value_keys(column, pa.array([str(constant)]))
        if column in schema.field_of and not workers.each([key in key_map.keys]).any():
            raise InputError(
                f"features.training_only assumes that {column} is {constant!r}, which the logs hardly ever or never "
                "hold. Give a value that they do."
            )


def _rearranged(folder: Path, key_map: KeyMap, counts: KeyCounts, trainer: Trainer, theirs: DiskTable) -> DiskTable:
    """Copy the parent's table into the new key order. A new key starts from its fallback row, so its score holds."""
    fields = counts.fields[np.searchsorted(counts.keys, key_map.keys)]
    sources = np.concatenate([np.arange(key_map.fields), theirs.key_map.find(key_map.keys, fields)])

    def fill(rows: RowNumbers) -> Rows:
        copied = theirs.read(sources[rows])
        is_new = (sources[rows] < key_map.fields) & (rows >= key_map.fields)
        copied.accumulators[is_new] = trainer.optimizer.initial_accumulators
        return copied

    return DiskTable.create(folder, key_map, trainer.ranker.row_width, fill)
