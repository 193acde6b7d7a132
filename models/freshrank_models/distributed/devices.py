"""Chooses the device and the thread count of this process. Call these before TensorFlow's first operation."""

import os

import tensorflow as tf

from freshrank.errors import PermanentError


def require_gpu() -> None:
    if not tf.config.list_physical_devices("GPU"):
        raise PermanentError(
            "The spec has train.require_gpu, and TensorFlow finds no GPU here. Check the driver, that "
            "tensorflow[and-cuda] is installed, and that FRESHRANK_TRAIN_QUEUE leads to a GPU machine."
        )


def take_share(number: int, workers: int) -> None:
    """Give one of this machine's workers a GPU of its own, if there are any, and an equal share of the cores."""
    if gpus := tf.config.list_physical_devices("GPU"):
        if len(gpus) < workers:
            raise PermanentError(
                f"FRESHRANK_TRAIN_WORKERS is {workers}, and there are only {len(gpus)} GPUs. Lower it."
            )
        tf.config.set_visible_devices(gpus[number], "GPU")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    tf.config.threading.set_intra_op_parallelism_threads(max(cores // workers, 1))
