"""Synchronous data-parallel training. Each worker holds the whole model, and they exchange only gradients."""

import ipaddress
import os
import socket
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import numpy as np
import psutil
import tensorflow as tf
from numpy.typing import NDArray

_OWN_KEYS = 1 << 30  # The strategy numbers its own collectives from zero, so ours start far above.
_BLOCK_ROWS = 256


@dataclass(frozen=True)
class WorkerGroup:
    """The workers that train one model, by default only this process.

    The methods are collective: every worker must call them in the same order, and each call waits for all workers.
    """

    rank: int = 0
    size: int = 1
    strategy: tf.distribute.Strategy | None = None

    @classmethod
    def join(cls, addresses: Sequence[str], rank: int) -> Self:
        """Connect to the workers at these HOST:PORT addresses. Call this before TensorFlow's first operation."""
        resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
            tf.train.ClusterSpec({"worker": list(addresses)}),
            task_type="worker",
            task_id=rank,
            num_accelerators={"GPU": len(tf.config.get_visible_devices("GPU"))},
            rpc_layer="grpc",
        )
        workers = cls(rank, len(addresses), tf.distribute.MultiWorkerMirroredStrategy(resolver))
        hosts = {socket.gethostbyname(address.rpartition(":")[0]) for address in addresses}
        if hasattr(socket, "SO_BINDTODEVICE") and all(ipaddress.ip_address(host).is_loopback for host in hosts):
            _keep_to_loopback(int(addresses[rank].rpartition(":")[2]))
        return workers

    def exchange(
        self, dense: Sequence[tf.Tensor], rows: tf.Tensor, sparse: tf.Tensor
    ) -> tuple[list[tf.Tensor], tf.Tensor, tf.Tensor]:
        """Sum the dense gradients over all workers, and gather their table rows and sparse gradients.

        The tensors of `dense` must have fixed shapes. The gathered tensors are padded with zeros.
        """
        count, sizes, width = tf.size(rows), [each.shape.num_elements() for each in dense], sparse.shape[1]
        # A pair of keys stands for one shape, so each is used again whenever that shape is. The strategy's own methods
        # take a new key at each call, which the workers must first agree on, and cannot change shape within a loop.
        key = _OWN_KEYS + hash((sum(sizes), width)) % _OWN_KEYS
        group = {"group_size": self.size, "group_key": key, "ordering_token": []}
        flat = [
            *(tf.reshape(each, [-1]) for each in dense),
            tf.one_hot(self.rank, self.size, tf.cast(count, tf.float32)),
        ]
        total = tf.raw_ops.CollectiveReduceV2(
            input=tf.concat(flat, 0), merge_op="Add", final_op="Id", instance_key=_OWN_KEYS, **group
        )
        *pieces, counts = tf.split(total, [*sizes, self.size])
        blocks = tf.cast(tf.reduce_max(counts), tf.int32) // _BLOCK_ROWS + 1
        # Each row's number travels as one more column, which spares a round of messages.
        own = tf.concat([sparse, tf.bitcast(rows, tf.float32)[:, None]], 1)
        padded = tf.concat([own, tf.zeros([blocks * _BLOCK_ROWS - count, width + 1])], 0)
        everyones = tf.raw_ops.CollectiveGatherV2(input=padded, instance_key=_OWN_KEYS + blocks, **group)
        summed = [tf.reshape(piece, each.shape) for piece, each in zip(pieces, dense, strict=True)]
        return summed, tf.bitcast(everyones[:, -1], tf.int32), everyones[:, :-1]

    def each(self, numbers: Sequence[int]) -> NDArray[np.int64]:
        """Gather a few integers from every worker, into an array of shape [workers, numbers]."""
        with tf.device("CPU"):
            own = tf.constant([numbers], tf.int64)
            return np.asarray(own if self.strategy is None else self.strategy.gather(tf.identity(own), axis=0))


def _keep_to_loopback(port: int) -> None:
    """Restrict a port to loopback. TensorFlow listens on every interface, and runs any graph that it is sent."""
    for found in psutil.Process().net_connections("tcp"):
        if found.status == psutil.CONN_LISTEN and found.laddr.port == port:
            # Linux before 5.7 allows it to root only.
            with socket.socket(fileno=os.dup(found.fd)) as listener, suppress(PermissionError):
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
