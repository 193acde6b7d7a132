"""Computes the profile of one day. The cost does not grow with the day's size."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from freshrank.data_checks.profile import Profile, Spread
from freshrank.features.keys import value_keys
from freshrank.records.cache import key_counts, sample_of
from freshrank.records.key_counts import KeyCounts, merge_counts
from freshrank.records.manifest import Manifest, Records
from freshrank.records.moments import Moments
from freshrank.records.schema import Schema
from freshrank.spec import DataCheck


def profile(records: Records, day: Manifest, before: Sequence[Manifest]) -> Profile:
    """`before` has the periods whose values count as seen, the newest first."""
    shards, schema, rows = [shard for part in day.slices for shard in part.shards], day.columns, day.kept
    if not rows:
        return Profile(rows=0, rejected=day.rejected)
    moments = Moments.merge(shard.moments for shard in shards)
    keyed = [feature.name for feature in (*schema.singles, *schema.lists) if feature.is_logged]
    missing = dict(zip(keyed, np.sum([shard.missing for shard in shards], 0), strict=True))
    # A dense feature is missing if its first number is.
    missing |= {name: rows - moments.count[start] for name, start in schema.number_starts.items()}
    drifting = {name: schema.number_starts[name] for name in _checked(schema, "drift")}
    labels = {
        name: (sum(part.positives(at) for part in day.slices), sum(part.known(at) for part in day.slices))
        for at, name in enumerate(schema.labels)
    }
    return Profile(
        rows=rows,
        rejected=day.rejected,
        rejected_labels=day.rejected_labels,
        suspected_copies=day.suspected_copies,
        rates={name: positives / known for name, (positives, known) in labels.items() if known},
        unknown={name: 1 - known / rows for name, (_, known) in labels.items()},
        missing={name: missing[name] / rows for name in _checked(schema, "missing") if name not in day.as_served},
        unseen=_unseen(records, day, before) if before else {},
        numbers={name: Spread.of(moments, at) for name, at in drifting.items() if moments.count[at]},
    )


def _checked(schema: Schema, check: DataCheck) -> list[str]:
    return [column for column, feature in schema.logged.items() if check in feature.CHECKS]


def _unseen(records: Records, day: Manifest, before: Sequence[Manifest]) -> dict[str, float]:
    schema, ours, last = day.columns, _some_counts(records, [day]), _some_counts(records, before[:1])
    theirs = merge_counts([last, _some_counts(records, before[1:])])
    # A key that is newer than the served table has a missing value, which the first days may not have had.
    seen = np.concatenate([theirs.keys, *(value_keys(name, pa.array([""])) for name in day.as_served)])
    total = np.bincount(ours.fields, ours.counts, schema.fields)
    new = np.bincount(ours.fields, ours.counts * ~np.isin(ours.keys, seen), schema.fields)
    values = np.maximum(*(np.bincount(counts.fields, minlength=schema.fields) for counts in (ours, last)))
    named = [(schema.field_of[name], name) for name in _checked(schema, "unseen")]
    # A column that has one value all day, such as the month, is expected to change it.
    return {name: new[at] / total[at] for at, name in named if total[at] and values[at] > 1}


def _some_counts(records: Records, days: Sequence[Manifest]) -> KeyCounts:
    parts = sample_of([part for day in days for part in day.slices])
    for part in parts:
        part.verify(records)
    return merge_counts(key_counts(records, parts))
