"""A batch of scored rows as the metrics take it, and the bursts of rows that count as one observation."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from freshrank.features.keys import Keys
from freshrank.features.kinds import Categorical
from freshrank.records.manifest import Records, Slice
from freshrank.records.schema import ANONYMOUS, Schema
from freshrank.records.shards import sampled_counts
from freshrank.spec import Spec

Array = NDArray[Any]
# A burst has so many rows, and so many times the rows that its earlier share would give it.
LEAST_ROWS, SURGE = 8, 3
# An hour or a date surges too. A column of users has more values, both in all and among the judged rows.
LEAST_VALUES, LEAST_JUDGED_VALUES = 40, 5
MOST_BURSTS = 10_000


class Scored(NamedTuple):
    labels: NDArray[np.uint8]  # [rows, labels]: 0, 1 or UNKNOWN_LABEL
    scores: NDArray[np.float32]  # [rows, labels], as they are served
    weights: NDArray[np.float32]  # [rows]
    ids: NDArray[np.int64]  # [rows]
    units: NDArray[np.int64]  # [rows], keys; rows that share one are not independent
    groups: NDArray[np.int64]  # [rows], keys
    requests: NDArray[np.int64]  # [rows], keys
    segments: NDArray[np.int64]  # [rows, segments], keys
    as_logged: NDArray[np.float32]  # the scores with the logged values of training-only features, such as the position

    @classmethod
    def of(cls, labels: Array, scores: Array, weights: Array | None = None) -> "Scored":
        """Wrap independent rows. With one label, the labels and the scores may be vectors."""
        count, (labels, scores) = len(labels), (np.column_stack([array]) for array in (labels, scores))
        weights, nobody = np.ones(count, np.float32) if weights is None else weights, np.full(count, ANONYMOUS)
        segments = np.empty((count, 0), int)
        return cls(labels.astype(np.uint8), scores, weights, np.arange(count), nobody, nobody, nobody, segments, scores)

    @classmethod
    def joined(cls, batches: Iterable["Scored"]) -> "Scored":
        return cls(*map(np.concatenate, zip(*batches, strict=True)))

    def only(self, which: Array | slice) -> "Scored":
        return Scored._make(column[which] for column in self)

    def without_requests(self) -> "Scored":
        """Keep the units, and spare the work on the metrics within groups and requests."""
        nobody = np.full(len(self.ids), ANONYMOUS)
        units = np.where(self.units == ANONYMOUS, self.requests, self.units)
        return self._replace(units=units, groups=nobody, requests=nobody)

    def of_labels(self, positions: list[int]) -> "Scored":
        return self._replace(**{name: getattr(self, name)[:, positions] for name in ("labels", "scores", "as_logged")})


class Bursts(NamedTuple):
    field: int
    keys: Keys


def find_bursts(spec: Spec, records: Records, judged: Sequence[Slice], earlier: Sequence[Slice]) -> Bursts | None:
    """Find the heavy users among a day's newest rows, where the spec does not say which column names users.

    A value that is as common as ever, such as a country, will be there tomorrow too. One that has suddenly many rows is
    an accident of this sample. The categorical feature whose bursts have the most rows is chosen.
    """
    if spec.group or not earlier:
        return None
    schema, now, before = Schema.of(spec), sampled_counts(records, judged), sampled_counts(records, earlier)
    best, most = None, 0.0
    for field in (schema.field_of[feature.name] for feature in schema.singles if isinstance(feature, Categorical)):
        recent, usual = now.only(now.fields == field), before.only(before.fields == field)
        _, here, there = np.intersect1d(recent.keys, usual.keys, assume_unique=True, return_indices=True)
        if len(recent.keys) < LEAST_JUDGED_VALUES or len(recent.keys) + len(usual.keys) - len(here) < LEAST_VALUES:
            continue
        expected = np.zeros(len(recent.keys))
        expected[here] = usual.counts[there] * recent.counts.sum() / usual.counts.sum()
        excess = recent.counts - SURGE * expected
        surging = np.flatnonzero(excess >= LEAST_ROWS)
        if excess[surging].sum() > most:
            largest = surging[np.argsort(-excess[surging])[:MOST_BURSTS]]
            best, most = Bursts(field, recent.keys[largest]), excess[surging].sum()
    return best
