"""The embedding table in a model's memory. A row is a key's vector followed by its wide weight for each label."""

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from freshrank_models.embedding.disk_table import CHUNK_ROWS

INT8_LIMIT = 127


class FloatTable(tf.Module):  # type: ignore[misc]
    def __init__(self, values: NDArray[np.float32], vector_width: int) -> None:
        super().__init__()
        self._vector_width = vector_width
        # The length is left open, because each pass loads other rows.
        self.values = tf.Variable(values, shape=[None, values.shape[1]], name="table")

    def look_up(self, rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the vectors and the wide weights of these rows."""
        found = tf.gather(self.values, rows)
        return found[:, : self._vector_width], found[:, self._vector_width :]


class Int8Table(tf.Module):  # type: ignore[misc]
    """A quantised table. Each vector is kept in steps of 1/127 of its largest entry; wide weights stay float32."""

    def __init__(self, values: NDArray[np.float32], vector_width: int) -> None:
        super().__init__()
        codes = np.empty((len(values), vector_width), np.int8)
        floats = np.empty((len(values), 1 + values.shape[1] - vector_width), np.float32)
        for start in range(0, len(values), CHUNK_ROWS):
            chunk = slice(start, start + CHUNK_ROWS)
            vectors, wide = np.split(values[chunk], [vector_width], 1)
            step = np.abs(vectors).max(1, keepdims=True, initial=1e-30) / INT8_LIMIT
            codes[chunk], floats[chunk] = np.rint(vectors / step), np.hstack([step, wide])
        self.codes = tf.Variable(codes, trainable=False, name="codes")
        self.floats = tf.Variable(floats, trainable=False, name="steps_and_wide")

    def look_up(self, rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        floats = tf.gather(self.floats, rows)
        return tf.cast(tf.gather(self.codes, rows), tf.float32) * floats[:, :1], floats[:, 1:]
