"""TensorFlow's wire formats, written without TensorFlow so that Spark's executors need not load it."""

import struct
import zlib
from collections.abc import Iterator, Mapping

import google_crc32c
from isal import isal_zlib

_GZIP = 31


def gzipped(features: Mapping[str, bytes], incompressible: Mapping[str, bytes]) -> bytes:
    """Return one entry of a TFRecord file: a `tf.train.Example` that has one bytes value for each feature.

    It is two gzip members. The second is stored as it is, which is ten times as fast to write and to read.
    """
    first, second = ([part for entry in own.items() for part in _entry(*entry)] for own in (features, incompressible))
    opening = _head(1, size := sum(map(len, (*first, *second))))
    length = struct.pack("<Q", len(opening) + size)
    head, tail = b"".join([opening, *first]), b"".join(second)
    crc = google_crc32c.extend(google_crc32c.value(head), tail)
    head = length + _masked(google_crc32c.value(length)) + head
    return isal_zlib.compress(head, 1, _GZIP) + zlib.compress(tail + _masked(crc), 0, _GZIP)


def examples(content: bytes) -> Iterator[dict[str, memoryview]]:
    """Parse an inflated file of such entries."""
    rest = memoryview(content)
    while rest:
        length = int.from_bytes(rest[:8], "little")
        ((features,), rest) = _contents(rest[12 : 12 + length]), rest[16 + length :]
        entries = map(_contents, _contents(features))
        yield {str(name, "utf-8"): next(_contents(next(_contents(value)))) for name, value in entries}


def _entry(name: str, value: bytes) -> tuple[bytes, bytes]:
    """Return what comes before a feature's value, and the value."""
    before = b""
    for number in (1, 1, 2):
        before = _head(number, len(before) + len(value)) + before
    before = _head(1, len(name)) + name.encode() + before
    return _head(1, len(before) + len(value)) + before, value


def _head(number: int, length: int) -> bytes:
    head = bytearray([number << 3 | 2])
    while length > 0x7F:
        head.append(length & 0x7F | 0x80)
        length >>= 7
    head.append(length)
    return bytes(head)


def _masked(crc: int) -> bytes:
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _contents(message: memoryview) -> Iterator[memoryview]:
    """Yield the content of each field of a message."""
    while message:
        end = next(at for at in range(1, 11) if message[at] < 0x80) + 1
        length = sum((byte & 0x7F) << 7 * at for at, byte in enumerate(message[1:end]))
        yield message[end : end + length]
        message = message[end + length :]
