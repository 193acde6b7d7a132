"""The figures of one day that the checks compare. Their cost does not grow with the day."""

import math
from pathlib import Path

import numpy as np

from freshrank.records.key_counts import KeyCounts, merge_counts
from freshrank.records.manifest import Manifest, some_shards
from freshrank.records.moments import Moments
from freshrank.storage import Value

ROWS_FOR_UNSEEN = 500_000


class Spread(Value):
    """Of a numeric feature's finite values, on the signed-log scale."""

    count: float
    mean: float
    deviation: float


class Profile(Value):
    rows: int
    rejected: dict[str, int]
    rates: dict[str, float] = {}  # of each label
    missing: dict[str, float] = {}
    unseen: dict[str, float] = {}  # the share of a feature's values that the period before did not have
    numbers: dict[str, Spread] = {}

    @property
    def rejected_share(self) -> float:
        return sum(self.rejected.values()) / max(self.rows + sum(self.rejected.values()), 1)


def profile(records: Path, day: Manifest, before: Manifest | None) -> Profile:
    shards, features, rows = [shard for part in day.slices for shard in part.shards], day.columns.features, day.kept
    if not rows:
        return Profile(rows=0, rejected=day.rejected)
    moments = Moments.merge(shard.moments for shard in shards)
    # A vector stands or falls with its first entry.
    firsts = day.columns.number_starts
    missing = [*np.sum([shard.missing for shard in shards], 0), *(rows - moments.count[at] for at in firsts)]
    positives = np.sum([shard.positives for shard in shards], 0)
    return Profile(
        rows=rows,
        rejected=day.rejected,
        rates=dict(zip(day.columns.labels, positives / rows, strict=True)),
        missing=dict(zip(features.columns, np.array(missing) / rows, strict=True)),
        unseen=_unseen(records, day, before) if before else {},
        numbers={name: _spread(moments, at) for at, name in enumerate(features.numeric) if moments.count[at]},
    )


def _spread(moments: Moments, at: int) -> Spread:
    count = moments.count[at]
    mean = moments.total[at] / count
    return Spread(count=count, mean=mean, deviation=math.sqrt(max(moments.squares[at] / count - mean**2, 0)))


def _unseen(records: Path, day: Manifest, before: Manifest) -> dict[str, float]:
    schema, ours, theirs = day.columns, _some_counts(records, day), _some_counts(records, before)
    total = np.bincount(ours.fields, ours.counts, schema.fields)
    new = np.bincount(ours.fields, ours.counts * ~np.isin(ours.keys, theirs.keys, assume_unique=True), schema.fields)
    values = np.maximum(*(np.bincount(counts.fields, minlength=schema.fields) for counts in (ours, theirs)))
    named = [*enumerate(schema.features.categorical), *enumerate(schema.features.multi, schema.single_fields)]
    # What has one value all day, such as the month, is expected to change it.
    return {name: new[at] / total[at] for at, name in named if total[at] and values[at] > 1}


def _some_counts(records: Path, day: Manifest) -> KeyCounts:
    shards = sum(len(part.shards) for part in day.slices)
    parts = some_shards(day.slices, math.ceil(shards * ROWS_FOR_UNSEEN / day.kept))
    for part in parts:
        part.verify(records)
    return merge_counts(KeyCounts.read(part.path(records, part.shards[0].key_counts)) for part in parts)
