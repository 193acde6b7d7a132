"""Finds the heavy users among a day's newest rows, where the spec does not say which column names users.

A value that is as common as ever, such as a country, will be there tomorrow too. One that has suddenly many rows is an
accident of this sample, and so its rows count as one observation.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from freshrank.features.categorical import Categorical
from freshrank.features.keys import Keys
from freshrank.records.cache import sampled_counts
from freshrank.records.manifest import Records, Slice
from freshrank.records.schema import Schema
from freshrank.spec import Spec

# A burst has so many rows, and so many times the rows that its earlier share would give it.
LEAST_ROWS, SURGE = 8, 3
# An hour or a date surges too. A column of users has more values, both in all and among the judged rows.
LEAST_VALUES, LEAST_JUDGED_VALUES = 40, 5
MOST_BURSTS = 10_000


class Bursts(NamedTuple):
    field: int
    keys: Keys


def find_bursts(spec: Spec, records: Records, judged: Sequence[Slice], earlier: Sequence[Slice]) -> Bursts | None:
    """Choose the categorical feature whose bursts have the most rows."""
    if spec.group or not earlier:
        return None
    schema, now, before = Schema.of(spec), sampled_counts(records, judged), sampled_counts(records, earlier)
    best, most = None, 0.0
    for field in (schema.field_of[each.name] for each in schema.singles if isinstance(each, Categorical)):
        ours, theirs = now.only(now.fields == field), before.only(before.fields == field)
        _, here, there = np.intersect1d(ours.keys, theirs.keys, assume_unique=True, return_indices=True)
        if len(ours.keys) < LEAST_JUDGED_VALUES or len(ours.keys) + len(theirs.keys) - len(here) < LEAST_VALUES:
            continue
        expected = np.zeros(len(ours.keys))
        expected[here] = theirs.counts[there] * ours.counts.sum() / theirs.counts.sum()
        excess = ours.counts - SURGE * expected
        surging = np.flatnonzero(excess >= LEAST_ROWS)
        if excess[surging].sum() > most:
            largest = surging[np.argsort(-excess[surging])[:MOST_BURSTS]]
            best, most = Bursts(field, ours.keys[largest]), excess[surging].sum()
    return best
