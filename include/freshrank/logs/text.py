"""Reads a text file as lines. Compression and encoding are told by its content, never by its name."""

import codecs
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import BinaryIO

import pyarrow as pa

from freshrank.errors import FreshrankError, InputError, error_summary
from freshrank.spec.limits import LINE_BYTES
from freshrank.storage.location import Location, Remote

HEAD_LINES = 500
CHUNK_BYTES = 256 << 10
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"\x04\x22\x4d\x18": "lz4"}
_COMPRESSIONS |= {b"BZh%d1AY" % level: "bz2" for level in range(1, 10)}


@dataclass(frozen=True)
class TextFile:
    location: Location
    compression: str | None
    encoding: str | None  # None for UTF-8, in which a line that is not valid is read as Windows' Latin-1

    @classmethod
    def of(cls, location: Location, encoding: str | None = None) -> "TextFile":
        with _reading(location), location.open("rb") as file:
            magic = file.read(8)
            compression = next((name for start, name in _COMPRESSIONS.items() if magic.startswith(start)), None)
        with _reading(location), cls(location, compression, None)._opened() as stream:
            start = stream.read(4)
        if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            encoding = "utf-16"
        elif encoding is None and len(start) == 4 and (not any(start[::2]) or not any(start[1::2])):
            encoding = "utf-16-le" if start[0] else "utf-16-be"
        return cls(location, compression, encoding)

    @property
    def can_be_split(self) -> bool:
        return not (self.compression or self.encoding)

    def head(self) -> list[str]:
        with closing(self.lines()) as lines:  # type: ignore[type-var]
            return list(islice(lines, HEAD_LINES))

    def lines(self, start: int = 0, stop: int | None = None) -> Iterator[str]:
        """Yield the lines that begin in this range of bytes, without their line endings."""
        with _reading(self.location), self._opened() as stream:
            left = self._line_from(stream, stop) - self._line_from(stream, start) if stop else float("inf")
            pending = b""
            while left and (chunk := stream.read(int(min(CHUNK_BYTES, left)))):
                left, pending = left - len(chunk), pending + chunk
                if (cut := pending.rfind(b"\n") + 1 or pending.rfind(b"\r", 0, -1) + 1) > 0:
                    yield from _decoded(pending[:cut])
                    pending = pending[cut:]
                self._require_short(len(pending))
            yield from _decoded(pending)

    @contextmanager
    def _opened(self) -> Iterator[BinaryIO]:
        with self.location.open("rb") as file:
            stream = pa.input_stream(file, compression=self.compression) if not self.can_be_split else file
            yield pa.transcoding_input_stream(stream, self.encoding, "utf-8") if self.encoding else stream

    def _line_from(self, file: BinaryIO, offset: int) -> int:
        """Seek to the first line that begins at `offset` or later, and return its offset."""
        file.seek(at := max(offset - 1, 0))
        while offset and (chunk := file.read(1 << 16)):
            at += chunk.find(b"\n") + 1 or len(chunk)
            if b"\n" in chunk:
                break
            self._require_short(at - offset)
        file.seek(at)
        return at

    def _require_short(self, length: int) -> None:
        if length > LINE_BYTES:
            raise InputError(f"{self.location} has a line of over {LINE_BYTES >> 20} MiB. Put one row on each line.")


def _decoded(content: bytes) -> Iterator[str]:
    for line in content.splitlines():
        try:
            yield line.decode().removeprefix("\ufeff")
        except UnicodeDecodeError:
            yield line.decode("cp1252", "replace")


@contextmanager
def _reading(location: Location) -> Iterator[None]:
    try:
        yield
    except (UnicodeError, LookupError) as error:
        raise InputError(f"{location} is not in its encoding: {error_summary(error)}. Correct `encoding`.") from None
    except (OSError, RuntimeError, zlib.error, pa.ArrowException) as error:
        read_error = FreshrankError if isinstance(location, Remote) else InputError
        raise read_error(f"Cannot read {location}: {error_summary(error)}. Repair or replace it.") from None
