"""Converts a request's time to the logs' time zone, whose changes of offset are constants of the graph."""

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from freshrank.logs.times import local_times

DAY, QUARTER_HOUR, YEAR_2100 = 86_400, 900, 4_102_444_800


def local_seconds(texts: tf.Tensor, zone: str) -> tf.Tensor:
    """Read epochs in seconds to nanoseconds, as logs are read. An empty text is the server's own time."""
    is_empty = tf.equal(texts, "")
    epochs = tf.where(is_empty, tf.timestamp(), tf.strings.to_number(tf.where(is_empty, "0", texts), tf.float64))
    unit = tf.reduce_sum(tf.cast(epochs[:, None] >= np.array([1e11, 1e14, 1e17]), tf.int32), 1)
    seconds = tf.cast(tf.floor(epochs / tf.gather(np.array([1, 1e3, 1e6, 1e9]), unit)), tf.int64)
    changes, offsets = _changes(zone)
    return seconds + tf.gather(offsets, tf.raw_ops.UpperBound(sorted_inputs=changes[None], values=seconds[None])[0])


def _changes(zone: str) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the times at which the offset changes, and the offsets before, between and after them."""

    def offsets(seconds: NDArray[np.int64]) -> NDArray[np.int64]:
        return local_times(seconds * 1_000_000, zone) // 1_000_000 - seconds

    days = np.arange(0, YEAR_2100, DAY)
    changing = days[:-1][np.diff(offsets(days)) != 0]
    quarters = np.unique(np.append(0, changing[:, None] + np.arange(0, DAY + 1, QUARTER_HOUR)))
    own = offsets(quarters)
    starts = np.append(True, np.diff(own) != 0)
    return quarters[starts], np.append(own[0], own[starts])
