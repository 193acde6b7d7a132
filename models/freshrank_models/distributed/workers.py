"""The workers of a synchronous training, which exchange arrays over TCP connections between all pairs of them.

TensorFlow's own collectives take nine times the CPU for this, and need a server that runs any graph it is sent.
"""

import hmac
import socket
import struct
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import reduce
from hashlib import sha256
from typing import Any, Literal, Self, get_args

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from freshrank.errors import PermanentError
from freshrank_models.distributed.devices import DeviceCollectives, can_keep_to_loopback

_HELLO = struct.Struct("<32sII")  # a digest of the shared secret, the caller's rank, and the number of the mesh
_LENGTH = struct.Struct("<Q")
SECONDS_TO_SAY_HELLO = 10
Channel = Literal["main", "passes", "requests"]
# On the devices, each worker receives all parts of a swap. That pays only over the fast links of one machine's GPUs.
MOST_TO_SWAP_ON_DEVICES = 8


class LostWorkerError(Exception):
    """Another worker has closed its connection. That one reports the cause."""


class Mesh:
    """One connection to each other worker. Only one thread may use it at a time."""

    def __init__(self, rank: int, connections: dict[int, socket.socket]) -> None:
        self._rank, self._connections, self._sender = rank, connections, ThreadPoolExecutor(1)

    @classmethod
    def connect(
        cls, listener: socket.socket, addresses: Sequence[tuple[str, int]], rank: int, secret: str, count: int
    ) -> list[Self]:
        """Make `count` meshes: call the workers of lower rank, and take the calls of the others."""
        digest, meshes = sha256(secret.encode()).digest(), [dict[int, socket.socket]() for _ in range(count)]
        for number, connections in enumerate(meshes):
            for peer, address in enumerate(addresses[:rank]):
                connections[peer] = socket.create_connection(address)
                connections[peer].sendall(_HELLO.pack(digest, rank, number))
        while any(len(connections) < len(addresses) - 1 for connections in meshes):
            caller = listener.accept()[0]
            caller.settimeout(SECONDS_TO_SAY_HELLO)
            with suppress(OSError):
                claimed, peer, number = _HELLO.unpack(_filled(caller, bytearray(_HELLO.size)))
                if hmac.compare_digest(claimed, digest):
                    meshes[number][peer] = caller
                    continue
            caller.close()
        for connection in (link for connections in meshes for link in connections.values()):
            connection.settimeout(None)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return [cls(rank, connections) for connections in meshes]

    def exchange(self, arrays: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        """Send `arrays[w]` to worker w, and return what each has sent here. The arrays differ only in length."""
        size, kept = len(arrays), arrays[self._rank]
        # At turn t, each worker sends to the one t places after it, which is just then receiving from it.
        sent = self._sender.submit(self._send, arrays, [(self._rank + turn) % size for turn in range(1, size)])
        received = list(arrays)
        try:
            for peer in ((self._rank - turn) % size for turn in range(1, size)):
                (length,) = _LENGTH.unpack(_filled(self._connections[peer], bytearray(_LENGTH.size)))
                received[peer] = np.empty((length, *kept.shape[1:]), kept.dtype)
                _filled(self._connections[peer], _bytes_of(received[peer]))
            sent.result()
        except OSError as error:
            raise LostWorkerError(str(error)) from error
        return received

    def hang_up(self) -> None:
        for connection in self._connections.values():
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def _send(self, arrays: Sequence[NDArray[Any]], peers: list[int]) -> None:
        for peer in peers:
            self._connections[peer].sendall(_LENGTH.pack(len(arrays[peer])))
            self._connections[peer].sendall(_bytes_of(np.ascontiguousarray(arrays[peer])))


def _bytes_of(array: NDArray[Any]) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _filled(connection: socket.socket, buffer: bytearray | memoryview) -> bytearray | memoryview:
    rest = memoryview(buffer)
    while len(rest):
        if not (count := connection.recv_into(rest, 0, socket.MSG_WAITALL)):
            raise ConnectionResetError("the connection was closed")
        rest = rest[count:]
    return buffer


@dataclass(frozen=True)
class WorkerGroup:
    """The workers that train or score one model, by default only this process.

    The methods are collective: every worker must call them in the same order, and each call waits for all workers.
    So each thread that calls them needs a channel of its own.
    """

    rank: int = 0
    size: int = 1
    meshes: Mapping[Channel, Mesh] = field(default_factory=dict)
    on_devices: DeviceCollectives | None = None
    channel: Channel = "main"

    @classmethod
    def join(
        cls,
        listener: socket.socket,
        addresses: Sequence[tuple[str, int]],
        rank: int,
        secret: str,
        on_devices: bool,
        is_confined: bool = False,
    ) -> Self:
        """Connect to the workers that listen at these addresses. Call this before TensorFlow's first operation.

        Tensors go from device to device if all workers ask for that, and otherwise through the hosts. The former takes
        a server that runs any graph that it is sent, so it must stay on loopback, unless the network `is_confined`.
        """
        meshes = Mesh.connect(listener, addresses, rank, secret, len(get_args(Channel)))
        workers = cls(rank, len(addresses), dict(zip(get_args(Channel), meshes, strict=True)))
        listener.close()  # TensorFlow's server takes its port.
        if not workers.each([on_devices and (is_confined or can_keep_to_loopback(addresses))]).all():
            return workers
        workers = replace(workers, on_devices=DeviceCollectives.join(addresses, rank))
        workers.require_sound()
        return workers

    def require_sound(self) -> None:
        """Try the exchanges of tensors. One that went wrong would teach the table nonsense, and raise no error."""
        ranks = tf.range(self.size, dtype=tf.float32)
        swapped, summed = self.all_to_all(ranks + self.size * self.rank), self.summed(ranks + self.rank)
        expected = [self.size * ranks + self.rank, self.size * ranks + sum(range(self.size))]
        if not np.array_equal([swapped, summed], expected):
            raise PermanentError(
                "The workers' devices do not exchange tensors correctly. Check the installation of NCCL, or train "
                "with one worker."
            )

    def hang_up(self) -> None:
        """End every wait for this worker, and every wait of its threads for the others."""
        for mesh in self.meshes.values():
            mesh.hang_up()

    def on(self, channel: Channel) -> Self:
        return replace(self, channel=channel)

    def exchange(self, arrays: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        """Send `arrays[w]` to worker w, and return what each worker has sent here. They may differ in length."""
        return list(arrays) if self.size == 1 else self.meshes[self.channel].exchange(arrays)

    def gather(self, array: NDArray[Any]) -> list[NDArray[Any]]:
        """Return every worker's array."""
        return self.exchange([array] * self.size)

    def collect(self, array: NDArray[Any]) -> NDArray[Any]:
        """Join all workers' arrays on the first worker. The others get an empty one."""
        return np.concatenate(self.exchange([array, *[array[:0]] * (self.size - 1)]))

    def each(self, numbers: Sequence[int]) -> NDArray[np.int64]:
        """Gather a few integers from every worker, into an array of shape [workers, numbers]."""
        return np.stack(self.gather(np.array(numbers, np.int64)))

    def all_to_all(self, tensor: tf.Tensor) -> tf.Tensor:
        """Cut a tensor into equal parts along its first axis, and swap them: worker w gets every worker's part w."""
        if self.on_devices and self.size <= MOST_TO_SWAP_ON_DEVICES:
            return self.on_devices.all_to_all(tensor)
        return tf.constant(np.concatenate(self.exchange(np.split(np.asarray(tensor), self.size))))

    def summed(self, vector: tf.Tensor) -> tf.Tensor:
        """Sum a vector over all workers. Each adds up one part, so all get the very same result."""
        if self.on_devices:
            return self.on_devices.summed(vector)
        part = reduce(np.add, self.exchange(np.array_split(np.asarray(vector), self.size)))
        return tf.constant(np.concatenate(self.gather(part)))
