"""The ranker's layers for particular kinds of feature: attention to sequences, curves of numbers, and rates."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from freshrank.records.schema import Schema
from freshrank_models.embedding.lookup import Lookup

# The knots are evenly spaced over so many standard deviations to each side. Beyond them, a curve is flat.
KNOTS, REACH = 16, 2.5
# Adam moves a weight by about its rate a step, and a knot has a long way to go in a few hundred steps.
GAIN = 10.0
# A rate starts out as if the rarer outcome had been seen this often, at the label's overall rate.
PRIOR_OUTCOMES = 2.0
STARTING_SLOPE = 0.7


class Attended(NamedTuple):
    """A sequence as a network sees it. B is N, or 1 if all N rows have the same items."""

    candidate: tf.Tensor  # [N, width]
    items: tf.Tensor  # [B, length, width], newest first
    mask: tf.Tensor  # [N, length], true where there is an item

    def for_each_row(self) -> "Attended":
        return self._replace(items=tf.broadcast_to(self.items, [tf.shape(self.mask)[0], *self.items.shape[1:]]))


class Attention(tf.Module):  # type: ignore[misc]
    """Sums a sequence's items, each weighted by sigmoid(candidate W item + the bias of its place).

    As in the paper the weights are not normalised, so the sum shows how much of the history bears on the candidate.
    The paper's activation unit has a hidden layer for each pair. This one is bilinear, so a request is one product.
    Zhou and others, "Deep Interest Network" (2018).
    """

    def __init__(self, width: int, length: int) -> None:
        super().__init__()
        self.likeness = tf.Variable(tf.eye(width), name="likeness")
        self.recency = tf.Variable(tf.zeros([length]), name="recency")

    def __call__(self, sequence: Attended) -> tf.Tensor:
        """Return one vector for each row, of shape [N, width]."""
        rows, lists = tf.shape(sequence.candidate)[0], tf.shape(sequence.items)[0]
        (_, length, width), sharing = sequence.items.shape, rows // tf.maximum(lists, 1)
        queries = tf.reshape(sequence.candidate @ self.likeness, [lists, sharing, width])
        scores = tf.reshape(tf.matmul(queries, sequence.items, transpose_b=True), [rows, length])
        present = tf.cast(sequence.mask, tf.float32)
        scale = tf.math.rsqrt(tf.maximum(tf.reduce_sum(present, 1, keepdims=True), 1))
        weights = 2 * tf.sigmoid(scores + self.recency) * present * scale
        return tf.reshape(tf.reshape(weights, [lists, sharing, length]) @ sequence.items, [rows, width])


class Curves(tf.Module):  # type: ignore[misc]
    """Gives each numeric feature a piecewise-linear effect of its own on the logits.

    Hidden layers take many epochs to find a step or a wave in one number, which boosted trees see at once
    (Gorishniy and others, "On Embeddings for Numerical Features in Tabular Deep Learning", 2022).
    """

    def __init__(self, numbers: int, labels: int) -> None:
        super().__init__()
        self._numbers = numbers
        self.heights = tf.Variable(tf.zeros([numbers * KNOTS, labels]), name="heights")

    def __call__(self, scaled: tf.Tensor, lookup: Lookup = Lookup()) -> tf.Tensor:
        """Map scaled numbers, which begin with the numeric features, to logits of shape [N, labels]."""
        place = (tf.clip_by_value(scaled[:, : self._numbers], -REACH, REACH) + REACH) * ((KNOTS - 1) / (2 * REACH))
        if not lookup.by_product:  # On an accelerator, all samples' additions to a knot would wait for each other.
            nearness = tf.nn.relu(1 - tf.abs(place[:, :, None] - np.arange(KNOTS, dtype=np.float32)))
            return GAIN * (tf.reshape(nearness, [-1, self._numbers * KNOTS]) @ self.heights)
        below = tf.clip_by_value(tf.cast(place, tf.int32), 0, KNOTS - 2)
        knots, past = below + KNOTS * np.arange(self._numbers, dtype=np.int32), place - tf.cast(below, tf.float32)
        rises = self.heights[1:] - self.heights[:-1]
        return GAIN * (lookup.row_sums(self.heights, knots, 1.0) + lookup.row_sums(rises, knots, past))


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
        shown, positive = (tf.where(tf.math.is_finite(count) & (count > 0), count, 0.0) for count in counts)
        overall = tf.gather(self.overall, self._labels)
        prior = PRIOR_OUTCOMES / tf.minimum(overall, 1 - overall)
        negative = tf.maximum(shown - positive, 0)
        return tf.math.log1p(positive / (prior * overall)) - tf.math.log1p(negative / (prior * (1 - overall)))
