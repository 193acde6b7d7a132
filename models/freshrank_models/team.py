"""The processes that train one model in step. Each holds the whole model, and they exchange only gradients."""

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


@dataclass(frozen=True)
class Team:
    """By default, one worker alone. All must call the same methods in the same order, and each waits for the others."""

    rank: int = 0
    size: int = 1
    strategy: tf.distribute.Strategy | None = None

    @classmethod
    def join(cls, addresses: Sequence[str], rank: int) -> Self:
        """Each address is HOST:PORT. This must come before TensorFlow's first operation."""
        resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
            tf.train.ClusterSpec({"worker": list(addresses)}),
            task_type="worker",
            task_id=rank,
            num_accelerators={"GPU": len(tf.config.get_visible_devices("GPU"))},
            rpc_layer="grpc",
        )
        team = cls(rank, len(addresses), tf.distribute.MultiWorkerMirroredStrategy(resolver))
        hosts = {socket.gethostbyname(address.rpartition(":")[0]) for address in addresses}
        if hasattr(socket, "SO_BINDTODEVICE") and all(ipaddress.ip_address(host).is_loopback for host in hosts):
            _keep_to_loopback(int(addresses[rank].rpartition(":")[2]))
        return team

    def summed(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Floats of fixed shapes, sent as one."""
        if self.strategy is None:
            return list(tensors)
        total = self.strategy.reduce("SUM", tf.concat([tf.reshape(each, [-1]) for each in tensors], 0), axis=None)
        pieces = tf.split(total, [each.shape.num_elements() for each in tensors])
        return [tf.reshape(piece, each.shape) for piece, each in zip(pieces, tensors, strict=True)]

    def gathered(self, rows: tf.Tensor) -> tf.Tensor:
        """Everyone's, in order of rank. They may be of different lengths."""
        return rows if self.strategy is None else self.strategy.gather(tf.identity(rows), axis=0)

    def each(self, numbers: Sequence[int]) -> NDArray[np.int64]:
        """[workers, numbers]."""
        with tf.device("CPU"):
            return np.asarray(self.gathered(tf.constant([numbers], tf.int64)))


def _keep_to_loopback(port: int) -> None:
    """TensorFlow listens on every interface whatever its address, and runs any graph that it is sent."""
    for found in psutil.Process().net_connections("tcp"):
        if found.status == psutil.CONN_LISTEN and found.laddr.port == port:
            # Linux before 5.7 allows it to root only.
            with socket.socket(fileno=os.dup(found.fd)) as listener, suppress(PermissionError):
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
