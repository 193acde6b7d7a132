"""The kinds of label. Each is one class, which owns the label's value and mask, its loss, its output and its metrics.

To add a kind, subclass `Label` and return it from `labels_named`, which the spec and the records' schema must then tell
which labels are of that kind. Extraction, training, the export and evaluation ask the label, and do not know its kind.
The core loads no TensorFlow, so the model passes it in as `tf`.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from freshrank.labels import UNKNOWN_LABEL
from freshrank.labels.metrics import METRICS, Metric
from freshrank.logs.values import as_answers

# One entry for each row, in a NumPy array or a tensor.
Column = Any


class LoggedLabel(NamedTuple):
    values: NDArray[np.int8]  # as a record stores them
    unusable: NDArray[np.bool_]  # the rows to reject
    minus: NDArray[np.bool_]  # the rows in which the logs have -1, which may stand for false or for unknown


@dataclass(frozen=True)
class Label(ABC):
    """One thing that a model predicts. The model has one logit for it, and serves one output under its name."""

    # What evaluation measures for a label of this kind.
    metrics: ClassVar[Mapping[str, Metric]]

    name: str

    @abstractmethod
    def from_logs(self, logged: pa.Array) -> LoggedLabel:
        """Convert the logged column to the values that records store."""

    def is_known(self, values: Column) -> Column:
        """Return the mask. A row whose label is not known adds nothing to the loss or to the metrics."""
        return values != UNKNOWN_LABEL

    def is_positive(self, values: Column) -> Column:
        """Tell which rows are always trained on, whatever `train.keep_negatives` says."""
        return self.is_known(values) & (values > 0)

    @abstractmethod
    def loss(self, logits: Column, values: Column, tf: ModuleType) -> Column:
        """Return each row's loss. It must be finite in masked rows too, where it is then given no weight."""

    @abstractmethod
    def output(self, logits: Column, tf: ModuleType) -> Column:
        """Return the score that callers get."""

    @abstractmethod
    def logit(self, outputs: Column) -> Column:
        """Invert `output`, in NumPy."""


@dataclass(frozen=True)
class Binary(Label):
    """A label that is true or false, such as a click. Its output is the chance that it is true."""

    metrics = METRICS

    def from_logs(self, logged: pa.Array) -> LoggedLabel:
        numbers, is_null = as_answers(logged)
        # A row with a count of 2 is rejected, and the data checks still have to know that it was no negative.
        values = np.where(np.isnan(numbers), UNKNOWN_LABEL, numbers > 0).astype(np.int8)
        return LoggedLabel(values, unusable=~(is_null | (numbers == 0) | (np.abs(numbers) == 1)), minus=numbers == -1)

    def loss(self, logits: Column, values: Column, tf: ModuleType) -> Column:
        """Return the log loss, -y ln(p) - (1 - y) ln(1 - p) with p = sigmoid(logit)."""
        return tf.nn.sigmoid_cross_entropy_with_logits(values, logits)

    def output(self, logits: Column, tf: ModuleType) -> Column:
        return tf.sigmoid(logits)

    def logit(self, outputs: Column) -> Column:
        chances = np.clip(np.asarray(outputs, np.float64), 1e-12, 1 - 1e-12)
        return np.log(chances / (1 - chances))


def labels_named(names: Iterable[str]) -> list[Label]:
    """Return the labels of a spec or a schema, in its order."""
    return [Binary(name) for name in names]


def row_losses(
    labels: Sequence[Label], logits: Sequence[Column], values: Sequence[Column], weights: Column, tf: ModuleType
) -> Column:
    """Return what training minimises: each row's weight times its losses, summed over the labels that it has."""
    return sum(
        weights * tf.cast(label.is_known(value), weights.dtype) * label.loss(logit, value, tf)
        for label, logit, value in zip(labels, logits, values, strict=True)
    )
