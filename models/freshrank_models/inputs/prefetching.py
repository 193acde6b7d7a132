"""Prepares the next batches on another thread and copies them to the device, while the current step runs."""

import time
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import tensorflow as tf

BATCHES_AHEAD = 3
Tensors = TypeVar("Tensors")


def prefetched(items: Iterator[Tensors], device: str) -> Generator[tuple[Tensors, float], None, None]:
    """Yield each item's tensors on the device, with the seconds that were spent waiting for them."""

    def fetch() -> Tensors | None:
        with tf.device("CPU"):
            item = next(items, None)
        with tf.device(device):
            copied: Tensors | None = tf.nest.map_structure(copy, item)
        return copied

    def copy(tensor: tf.Tensor | None) -> tf.Tensor | None:
        return tensor if tensor is None or tensor.device == device else tf.identity(tensor)

    with ThreadPoolExecutor(1) as thread:
        coming = deque(thread.submit(fetch) for _ in range(BATCHES_AHEAD))
        while True:
            started = time.perf_counter()
            if (item := coming.popleft().result()) is None:
                return
            coming.append(thread.submit(fetch))
            yield item, time.perf_counter() - started


def retyped(tensors: Tensors, old: tf.DType, new: tf.DType) -> Tensors:
    """Reinterpret the tensors of one type as another.

    TensorFlow keeps int32 tensors in the host's memory, so ids travel to a compiled step as uint32.
    """

    def cast(tensor: tf.Tensor | None) -> tf.Tensor | None:
        return tf.bitcast(tensor, new) if tensor is not None and tensor.dtype == old else tensor

    result: Tensors = tf.nest.map_structure(cast, tensors)
    return result
