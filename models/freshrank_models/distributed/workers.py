"""The workers of a synchronous training, which exchange arrays over TCP connections between all pairs of them.

TensorFlow's own collectives take nine times the CPU for this, have no all-to-all between processes, and need a
server that runs any graph it is sent.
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
import pyarrow as pa
from numpy.typing import NDArray

_HELLO = struct.Struct("<32sII")  # a digest of the shared secret, the caller's rank, and the number of the mesh
_LENGTH = struct.Struct("<Q")
SECONDS_TO_SAY_HELLO = 10
Channel = Literal["main", "passes", "requests", "sums"]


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
    channel: Channel = "main"

    @classmethod
    def join(cls, listener: socket.socket, addresses: Sequence[tuple[str, int]], rank: int, secret: str) -> Self:
        """Connect to the workers that listen at these addresses, and stop listening."""
        with listener:
            meshes = Mesh.connect(listener, addresses, rank, secret, len(get_args(Channel)))
        return cls(rank, len(addresses), dict(zip(get_args(Channel), meshes, strict=True)))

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

    def exchange_rows(self, tables: Sequence[pa.Table]) -> pa.Table:
        """Send a table to each worker, and join those that come."""

        def serialised(table: pa.Table) -> NDArray[np.uint8]:
            with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as stream:
                stream.write_table(table)
            return np.frombuffer(sink.getvalue(), np.uint8)

        messages = self.exchange(list(map(serialised, tables)))
        return pa.concat_tables(pa.ipc.open_stream(pa.py_buffer(message)).read_all() for message in messages)

    def collect(self, array: NDArray[Any]) -> NDArray[Any]:
        """Join all workers' arrays on the first worker. The others get an empty one."""
        return np.concatenate(self.exchange([array, *[array[:0]] * (self.size - 1)]))

    def each(self, numbers: Sequence[int]) -> NDArray[np.int64]:
        """Gather a few integers from every worker, into an array of shape [workers, numbers]."""
        return np.stack(self.gather(np.array(numbers, np.int64)))

    def all_to_all(self, array: NDArray[Any]) -> list[NDArray[Any]]:
        """Cut an array into equal parts along its first axis, and swap them: worker w gets every worker's part w."""
        return self.exchange(np.split(array, self.size))

    def summed(self, vector: NDArray[Any]) -> NDArray[Any]:
        """Sum a vector over all workers. Each adds up one part, so all get the very same result."""
        return np.concatenate(self.gather(reduce(np.add, self.exchange(np.array_split(vector, self.size)))))
