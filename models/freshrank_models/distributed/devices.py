"""Chooses a process's device and threads. Do both before TensorFlow's first operation."""

import ctypes
import os
import sys
from pathlib import Path

import tensorflow as tf

from freshrank.errors import PermanentError

CPU_INFO = Path("/proc/cpuinfo")


def find_gpus(required: bool = False) -> list[tf.config.PhysicalDevice]:
    """List the GPUs. TensorFlow 2.21 does not search pip's folder for cuSOLVER, and without it ignores all GPUs."""
    for folder in sys.path:
        for library in Path(folder).glob("nvidia/cusolver/lib/libcusolver.so.11"):
            ctypes.CDLL(str(library))
    gpus = list(tf.config.list_physical_devices("GPU"))
    if required and not gpus:
        raise PermanentError(
            "The spec has train.require_gpu, and TensorFlow finds no GPU here. Check the driver, that "
            "freshrank[gpu] is installed, and that FRESHRANK_TRAIN_QUEUE leads to a GPU machine."
        )
    return gpus


def take_share(number: int, workers: int) -> None:
    """Give one of this machine's workers an equal share of the cores, and a GPU if there are any."""
    if gpus := find_gpus():
        if len(gpus) < workers:
            raise PermanentError(
                f"FRESHRANK_TRAIN_WORKERS is {workers}, and there are only {len(gpus)} GPUs. Lower it."
            )
        tf.config.set_visible_devices(gpus[number], "GPU")
    tf.config.threading.set_inter_op_parallelism_threads(max(cores() // workers, 1))


def cores() -> int:
    """Count the cores that this process may keep busy."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(int(tf.config.threading.get_inter_op_parallelism_threads()), 0) or allowed


def has_bfloat16() -> bool:
    """Tell whether the device that trains multiplies bfloat16 in hardware. Emulating it is slower than float32."""
    if gpus := tf.config.get_visible_devices("GPU"):
        return bool(tf.config.experimental.get_device_details(gpus[0]).get("compute_capability", (0, 0)) >= (8, 0))
    return CPU_INFO.exists() and not {"avx512_bf16", "amx_bf16"}.isdisjoint(CPU_INFO.read_text().split())
