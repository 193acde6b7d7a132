"""A batch of scored rows, as the metrics take it."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from freshrank.records.schema import ANONYMOUS

Array = NDArray[Any]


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
        count, (labels, scores) = len(labels), (np.column_stack([each]) for each in (labels, scores))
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
