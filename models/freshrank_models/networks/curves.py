"""Gives each numeric feature a piecewise-linear effect of its own on the logits.

Hidden layers take many epochs to find a step or a wave in one number, which boosted trees see at once
(Gorishniy and others, "On Embeddings for Numerical Features in Tabular Deep Learning", 2022).
"""

import numpy as np
import tensorflow as tf

# The knots are evenly spaced over so many standard deviations to each side. Beyond them, a curve is flat.
KNOTS, REACH = 16, 2.5
# Adam moves a weight by about its rate a step, and a knot has a long way to go in a few hundred steps.
GAIN = 10.0


class Curves(tf.Module):  # type: ignore[misc]
    def __init__(self, numbers: int, labels: int) -> None:
        super().__init__()
        self._numbers = numbers
        self.heights = tf.Variable(tf.zeros([numbers * KNOTS, labels]), name="heights")

    def __call__(self, scaled: tf.Tensor) -> tf.Tensor:
        """Map scaled numbers, which begin with the numeric features, to logits of shape [N, labels]."""
        place = (tf.clip_by_value(scaled[:, : self._numbers], -REACH, REACH) + REACH) * ((KNOTS - 1) / (2 * REACH))
        nearness = tf.nn.relu(1 - tf.abs(place[:, :, None] - np.arange(KNOTS, dtype=np.float32)))
        return GAIN * (tf.reshape(nearness, [-1, self._numbers * KNOTS]) @ self.heights)
