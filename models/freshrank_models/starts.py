"""The model that a pass begins with: a new one, or a copy of its parent with the table rearranged for the new keys."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa

from freshrank.errors import InputError
from freshrank.records.key_counts import KeyCounts, merge_counts
from freshrank.records.keys import value_keys
from freshrank.records.manifest import Slice
from freshrank.records.moments import Moments
from freshrank.records.schema import Schema
from freshrank.spec import Features, Spec
from freshrank_models import checkpoint
from freshrank_models.admission import admit
from freshrank_models.key_map import KeyMap
from freshrank_models.ranker import Ranker
from freshrank_models.trainer import Trainer


def start(records: Path, slices: Sequence[Slice], spec: Spec, parent: Path | None = None) -> tuple[Trainer, KeyCounts]:
    """A trainer for these slices, and the key counts for its checkpoint. `parent` is a checkpoint, and is only read."""
    schema = Schema.of(spec)
    inherited = [checkpoint.load_counts(parent)] if parent else []
    fresh = (KeyCounts.read(part.path(records, shard.key_counts)) for part in slices for shard in part.shards)
    key_map, counts = admit(schema.fields, merge_counts(chain(inherited, fresh)), spec.table)
    _require_constants(spec.features, key_map)
    if parent:
        return _warm(parent, key_map, counts), counts
    shards = [shard for part in slices for shard in part.shards]
    rates = (np.sum([shard.positives for shard in shards], 0) + 0.5) / (sum(shard.rows for shard in shards) + 1)
    moments = Moments.merge(shard.moments for shard in shards)
    return Trainer(Ranker.untrained(schema, spec.model, key_map, moments, rates)), counts


def _require_constants(features: Features, key_map: KeyMap) -> None:
    for column, constant in features.training_only.items():
        if column in features.categorical and value_keys(column, pa.array([str(constant)])) not in key_map.keys:
            raise InputError(
                f"features.training_only assumes that {column} is {constant!r}, which the logs hardly ever or never "
                "hold. Give a value that they do."
            )


def _warm(parent: Path, key_map: KeyMap, counts: KeyCounts) -> Trainer:
    """A new key starts as a copy of its fallback row, so that until it is learnt it scores as it did when unseen."""
    fields = counts.fields[np.searchsorted(counts.keys, key_map.keys)]
    sources = np.concatenate([np.arange(key_map.fields), checkpoint.load_key_map(parent).find(key_map.keys, fields)])
    is_new = (sources < key_map.fields) & (np.arange(key_map.rows) >= key_map.fields)
    return checkpoint.resume(parent, key_map, sources, is_new)
