"""Chooses a process's device and threads, and links the workers' GPUs. Do both before TensorFlow's first operation."""

import ctypes
import ipaddress
import os
import socket
import sys
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Self

import psutil
import tensorflow as tf

from freshrank.errors import PermanentError

CPU_INFO = Path("/proc/cpuinfo")
_OWN_KEYS = 1 << 30  # The strategy numbers its own collectives from zero, so ours start far above.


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


def take_share(number: int, workers: int) -> bool:
    """Give one of this machine's workers an equal share of the cores and a GPU. Return False if there are no GPUs."""
    if gpus := find_gpus():
        if len(gpus) < workers:
            raise PermanentError(
                f"FRESHRANK_TRAIN_WORKERS is {workers}, and there are only {len(gpus)} GPUs. Lower it."
            )
        tf.config.set_visible_devices(gpus[number], "GPU")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    tf.config.threading.set_intra_op_parallelism_threads(max(cores // workers, 1))
    return bool(gpus)


def has_bfloat16() -> bool:
    """Tell whether the device that trains multiplies bfloat16 in hardware. Emulating it is slower than float32."""
    if gpus := tf.config.get_visible_devices("GPU"):
        return bool(tf.config.experimental.get_device_details(gpus[0]).get("compute_capability", (0, 0)) >= (8, 0))
    return CPU_INFO.exists() and not {"avx512_bf16", "amx_bf16"}.isdisjoint(CPU_INFO.read_text().split())


class DeviceCollectives:
    """TensorFlow's collective ops, which move tensors between GPUs through NCCL, and not through the host."""

    def __init__(self, rank: int, size: int, strategy: tf.distribute.Strategy | None = None) -> None:
        self._rank, self._size, self._strategy, self._instances = rank, size, strategy, dict[Hashable, int]()

    @classmethod
    def join(cls, addresses: Sequence[tuple[str, int]], rank: int) -> Self:
        """Start TensorFlow's server at this worker's address. Call this before TensorFlow's first operation."""
        resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
            tf.train.ClusterSpec({"worker": [f"{host}:{port}" for host, port in addresses]}),
            task_type="worker",
            task_id=rank,
            num_accelerators={"GPU": len(tf.config.get_visible_devices("GPU"))},
            rpc_layer="grpc",
        )
        collectives = cls(rank, len(addresses), tf.distribute.MultiWorkerMirroredStrategy(resolver))
        if can_keep_to_loopback(addresses):
            _keep_to_loopback(addresses[rank][1])
        return collectives

    def all_to_all(self, tensor: tf.Tensor) -> tf.Tensor:
        """Gather everyone's tensors, and keep this worker's parts.

        TensorFlow 2.21's own all-to-all swaps only among one process's GPUs, and would silently return its input.
        """
        everyones = tf.raw_ops.CollectiveGatherV2(**self._arguments("gather", tf.reshape(tensor, [1, self._size, -1])))
        return tf.reshape(everyones[:, self._rank], tensor.shape)

    def summed(self, tensor: tf.Tensor) -> tf.Tensor:
        return tf.raw_ops.CollectiveReduceV2(merge_op="Add", final_op="Id", **self._arguments("sum", tensor))

    def _arguments(self, purpose: str, tensor: tf.Tensor) -> dict[str, object]:
        # An instance key stands for one shape, and is used again whenever that shape is. The strategy's own methods
        # take a new key at each call, which the workers must first agree on.
        instance = self._instances.setdefault((purpose, *tensor.shape), len(self._instances))
        return {
            "input": tensor,
            "group_size": self._size,
            "group_key": _OWN_KEYS,
            "instance_key": _OWN_KEYS + instance,
            "ordering_token": [],
            "communication_hint": "nccl" if "GPU" in tensor.device else "auto",
        }


def can_keep_to_loopback(addresses: Sequence[tuple[str, int]]) -> bool:
    """Tell whether all workers are on loopback, and this system lets a port that is open be restricted to it."""
    try:
        with socket.socket() as probe:
            _bind_to_loopback(probe)
    except (AttributeError, OSError):  # Only Linux has the option, and before 5.7 only for root.
        return False
    return all(ipaddress.ip_address(socket.gethostbyname(host)).is_loopback for host, _ in addresses)


def _keep_to_loopback(port: int) -> None:
    """Restrict a port to loopback. TensorFlow listens on every interface, and runs any graph that it is sent."""
    for connection in psutil.Process().net_connections("tcp"):
        if connection.status == psutil.CONN_LISTEN and connection.laddr.port == port:
            with socket.socket(fileno=os.dup(connection.fd)) as listener:
                _bind_to_loopback(listener)


def _bind_to_loopback(listener: socket.socket) -> None:
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
