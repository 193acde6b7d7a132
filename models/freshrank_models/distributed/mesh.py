"""TCP connections between all pairs of workers, which carry arrays and nothing else.

TensorFlow's own collectives take nine times the CPU for this, and need a server that runs any graph it is sent.
"""

import hmac
import socket
import struct
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from hashlib import sha256
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

_HELLO = struct.Struct("<32sII")  # a digest of the shared secret, the caller's rank, and the number of the mesh
_LENGTH = struct.Struct("<Q")
SECONDS_TO_SAY_HELLO = 10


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
                theirs, peer, number = _HELLO.unpack(_filled(caller, bytearray(_HELLO.size)))
                if hmac.compare_digest(theirs, digest):
                    meshes[number][peer] = caller
                    continue
            caller.close()
        for connection in (each for connections in meshes for each in connections.values()):
            connection.settimeout(None)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return [cls(rank, connections) for connections in meshes]

    def exchange(self, arrays: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        """Send `arrays[w]` to worker w, and return what each has sent here. The arrays differ only in length."""
        size, own = len(arrays), arrays[self._rank]
        # At turn t, each worker sends to the one t places after it, which is just then receiving from it.
        sent = self._sender.submit(self._send, arrays, [(self._rank + turn) % size for turn in range(1, size)])
        received = list(arrays)
        try:
            for peer in ((self._rank - turn) % size for turn in range(1, size)):
                (length,) = _LENGTH.unpack(_filled(self._connections[peer], bytearray(_LENGTH.size)))
                received[peer] = np.empty((length, *own.shape[1:]), own.dtype)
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
