"""Turns a counter's counts into smoothed rates."""

import numpy as np
import tensorflow as tf

from freshrank.records.schema import Schema

# A rate starts out as if the rarer outcome had been seen this often, at the label's overall rate.
PRIOR_OUTCOMES = 2.0
STARTING_SLOPE = 0.7


class Rates(tf.Module):  # type: ignore[misc]
    """Gives the log-odds of each window's smoothed rate of each label, less those of the label's overall rate."""

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        labels = len(schema.labels)
        starts = [
            schema.number_starts[counter.name] + 1 + window * (1 + labels)
            for counter in schema.counters
            for window in range(len(counter.windows))
        ]
        self._impressions = np.repeat(starts, labels).astype(np.int32)
        self._labels = np.tile(np.arange(labels, dtype=np.int32), len(starts))
        self.overall = tf.Variable(tf.fill([labels], 0.5), trainable=False, name="overall_rates")
        self.count = len(self._labels)
        # A rate says much of its own label, and Adam's small steps would take a long run to find that out.
        shares = [STARTING_SLOPE / len(counter.windows) for counter in schema.counters for _ in counter.windows]
        self.starting_slopes = np.kron(np.array(shares)[:, None], np.eye(labels)).astype(np.float32)

    def __call__(self, raw: tf.Tensor) -> tf.Tensor:
        counts = (tf.gather(raw, at, axis=1) for at in (self._impressions, self._impressions + 1 + self._labels))
        # Counts that a caller sends may be missing, or wrong.
        shown, positive = (tf.where(tf.math.is_finite(each) & (each > 0), each, 0.0) for each in counts)
        overall = tf.gather(self.overall, self._labels)
        prior = PRIOR_OUTCOMES / tf.minimum(overall, 1 - overall)
        negative = tf.maximum(shown - positive, 0)
        return tf.math.log1p(positive / (prior * overall)) - tf.math.log1p(negative / (prior * (1 - overall)))
