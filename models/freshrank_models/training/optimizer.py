"""Adagrad on the table rows that a batch uses, and Adam on everything else."""

import numpy as np
import tensorflow as tf

from freshrank.spec import Train
from freshrank_models.networks.ranker import Ranker

# The loss is summed, not averaged, so a key's step does not shrink as the batch grows.
VECTOR_ACCUMULATOR, WIDE_ACCUMULATOR = 0.01, 1.0
# Between these batch sizes, Adam's rate is the spec's. Outside them it follows the root of the size, up to a limit.
PLAIN_RATE_BATCHES, HIGHEST_RATE_SCALE = (256, 4096), 4.0
BETAS = (0.9, 0.999)


def dense_rate(rate: float, samples: tf.Tensor) -> tf.Tensor:
    """Adam takes steps of one size however noisy the gradient, so its rate must follow the batch."""
    by_size = tf.sqrt(samples / tf.clip_by_value(samples, *PLAIN_RATE_BATCHES))
    return rate * tf.minimum(by_size, HIGHEST_RATE_SCALE)


class Optimizer:
    def __init__(self, ranker: Ranker, train: Train) -> None:
        self._ranker, self.train = ranker, train
        self.initial_accumulators = np.repeat(
            np.array([VECTOR_ACCUMULATOR, WIDE_ACCUMULATOR * ranker.wide_gain**2], np.float32),
            [ranker.model.vector_width, len(ranker.schema.labels)],
        )
        self.accumulators = tf.Variable(tf.zeros([0, ranker.row_width]), shape=[None, ranker.row_width])
        self.rate_scale = tf.Variable(1.0)
        self.steps = tf.Variable(0, dtype=tf.int64)  # of this run; counted only where dropout needs it
        self.moments = [[tf.Variable(tf.zeros_like(weight)) for _ in BETAS] for weight in ranker.dense_trainable]
        self.beta_powers = tf.Variable(BETAS)

    @property
    def adam_state(self) -> list[tf.Variable]:
        return [self.beta_powers, *(moment for pair in self.moments for moment in pair)]

    def update_table(self, rows: tf.Tensor, values: tf.Tensor, gradient: tf.Tensor) -> None:
        """Update distinct rows of the table, given their current values."""
        # Keras's optimisers would touch every row, and TensorFlow's sparse Adagrad kernel takes twice as long.
        squares = tf.gather(self.accumulators, rows) + tf.square(gradient)
        if self.train.weight_decay:
            # A batch lists rows that it does not use, such as the fallbacks, and those stay as they are.
            decay = self.train.weight_decay * values * tf.sign(tf.abs(gradient))
            learnt = values - self.train.embedding_rate * (gradient * tf.math.rsqrt(squares) + decay)
        else:
            learnt = values - self.train.embedding_rate * gradient * tf.math.rsqrt(squares)
        for variable, new in ((self.accumulators, squares), (self._ranker.table.values, learnt)):
            tf.raw_ops.ResourceScatterUpdate(resource=variable.handle, indices=rows, updates=new)

    def update_dense(self, gradients: list[tf.Tensor], samples: tf.Tensor) -> None:
        rate = dense_rate(self.train.learning_rate, samples) * self.rate_scale
        powers, weights = self.beta_powers.read_value(), self._ranker.dense_trainable
        for weight, (first, second), gradient in zip(weights, self.moments, gradients, strict=True):
            if self.train.weight_decay and weight.shape.rank > 1:  # As in AdamW, which spares the biases.
                weight.assign_sub(rate * self.train.weight_decay * weight)
            tf.raw_ops.ResourceApplyAdam(
                var=weight.handle,
                m=first.handle,
                v=second.handle,
                beta1_power=powers[0],
                beta2_power=powers[1],
                lr=rate,
                beta1=BETAS[0],
                beta2=BETAS[1],
                epsilon=1e-7,
                grad=gradient,
            )
        self.beta_powers.assign(powers * BETAS)
        if self.train.dropout:
            self.steps.assign_add(1)
