"""TensorFlow's wire formats, written without TensorFlow so that Spark's executors need not load it."""

import struct
from collections.abc import Iterator, Mapping

import google_crc32c


def example(features: Mapping[str, bytes]) -> bytes:
    """Serialise a `tf.train.Example` that has one bytes value for each feature."""
    entries = (
        _field(1, _field(1, name.encode()) + _field(2, _field(1, _field(1, value)))) for name, value in features.items()
    )
    return _field(1, b"".join(entries))


def frame(payload: bytes) -> bytes:
    """Frame a payload as one entry of a TFRecord file."""
    length = struct.pack("<Q", len(payload))
    return b"".join((length, _masked_crc(length), payload, _masked_crc(payload)))


def examples(content: bytes) -> Iterator[dict[str, memoryview]]:
    """Parse a TFRecord file of what `example` writes."""
    rest = memoryview(content)
    while rest:
        length = int.from_bytes(rest[:8], "little")
        ((features,), rest) = _contents(rest[12 : 12 + length]), rest[16 + length :]
        entries = map(_contents, _contents(features))
        yield {str(name, "utf-8"): next(_contents(next(_contents(value)))) for name, value in entries}


def _field(number: int, content: bytes) -> bytes:
    head, length = bytearray([number << 3 | 2]), len(content)
    while length > 0x7F:
        head.append(length & 0x7F | 0x80)
        length >>= 7
    head.append(length)
    return bytes(head) + content


def _masked_crc(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _contents(message: memoryview) -> Iterator[memoryview]:
    """Yield the content of each field of a message that `_field` wrote."""
    while message:
        end = next(at for at in range(1, 11) if message[at] < 0x80) + 1
        length = sum((byte & 0x7F) << 7 * at for at, byte in enumerate(message[1:end]))
        yield message[end : end + length]
        message = message[end + length :]
