"""TensorFlow's wire formats, written without TensorFlow so that Spark's executors need not load it."""

import struct
from collections.abc import Mapping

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
