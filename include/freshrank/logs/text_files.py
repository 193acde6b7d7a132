"""What CSV and JSON lines share: a file's text in blocks of whole lines, and its splits."""

import codecs
import io
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import chardet
import filetype
import pyarrow as pa
import pyarrow.compute as pc

from freshrank.errors import InputError
from freshrank.logs import parts
from freshrank.logs.arrays import Problem, mask
from freshrank.logs.parts import LogFile, Split
from freshrank.logs.rejections import Reason, Rejection
from freshrank.spec.common import LINE_BYTES, QUOTED_BYTES
from freshrank.storage.location import Location

BLOCK_BYTES, HEAD_BYTES = 8 << 20, 1 << 20
_CODECS = {"gz": "gzip", "zst": "zstd", "lz4": "lz4", "bz2": "bz2"}
# Among digits and ids, chardet takes Western accents for any script, though with less confidence than this.
_CONFIDENT = 0.1
# Latin-1 repeats € and • and …, but never has four accents in a row. Such text would be garbled unseen.
_NOT_WESTERN = re.compile(rb"[^\x00-\x80\x85\x95]{4}")
# A byte that is not valid in the file's encoding becomes this non-character, so that only its own row is lost.
UNDECODED = "\uffff"
codecs.register_error("freshrank", lambda error: (UNDECODED, error.end))


@dataclass(frozen=True)
class Text:
    location: Location
    compression: str | None
    encoding: str
    is_named: bool = False  # whether the spec gave the encoding
    is_doubtful: bool = False  # whether it is a guess that the spec has to confirm

    @classmethod
    def of(cls, location: Location, encoding: str | None) -> Self:
        with location.open("rb") as content:
            compression = _CODECS.get(filetype.guess_extension(content.read(64) or b"\0"))
            if encoding:
                return cls(location, compression, encoding, is_named=True)
            content.seek(0)
            start = pa.input_stream(content, compression=compression).read(LINE_BYTES)
        guess = chardet.detect(start, False, chardet.EncodingEra.MODERN_WEB, max_bytes=LINE_BYTES, compat_names=False)
        name = guess["encoding"] or "cp1252"
        if name.startswith("utf"):
            return cls(location, compression, name)
        if start.isascii():
            return cls(location, compression, "utf-8")
        if _NOT_WESTERN.search(start) or (name != "cp1252" and guess["confidence"] >= _CONFIDENT):
            return cls(location, compression, name, is_doubtful=True)
        return cls(location, compression, "cp1252")

    def blocks(self, size: int, split: Split | None = None, skipped_lines: int = 0) -> Iterator[str]:
        """Yield about `size` characters at a time. Each block holds whole lines, and each ends in one line feed."""
        with self.location.open("rb") as content:
            stream = pa.input_stream(content, compression=self.compression)
            if split and split.stop:
                stream = stream.get_stream(split.start, split.stop - split.start)
            text = io.TextIOWrapper(stream, self.encoding, "freshrank")
            for _ in range(skipped_lines):
                text.readline()
            while block := text.read(size):
                block += (rest := text.readline(LINE_BYTES + 1))
                if len(rest) > LINE_BYTES:
                    raise InputError(f"{self.location} has a line of over {LINE_BYTES >> 20} MiB. Put one row on each.")
                yield block if block.endswith("\n") else block + "\n"

    def head(self) -> str:
        return next(self.blocks(HEAD_BYTES), "")


@dataclass(frozen=True)
class TextFile(LogFile):
    text: Text

    def splits(self, size: int) -> list[Split]:
        """Cut at the first line end of each stretch of the file, unless that may be within a row."""
        text, starts = self.text, [(0, 0)]
        if size <= parts.SPLIT_BYTES or text.compression or text.is_named or text.encoding[:6] in ("utf-16", "utf-32"):
            return [Split()]
        with self.location.open("rb") as content:
            for block in range(parts.SPLIT_BYTES, size, parts.SPLIT_BYTES):
                content.seek(first := max(block - QUOTED_BYTES, 0))
                around = content.read(3 * QUOTED_BYTES)
                end = around.find(b"\n", block - 1 - first) + 1
                before, after = (side.decode(text.encoding, "replace") for side in (around[:end], around[end:]))
                if end and starts[-1][1] < first + end < size and self.is_between_rows(before, after):
                    starts.append((block, first + end))
        return [Split(block, start, stop) for (block, start), (_, stop) in pairwise([*starts, (size, size)])]

    def is_between_rows(self, before: str, after: str) -> bool:
        return True


def undecoded(columns: Iterable[pa.Array]) -> Iterator[Problem]:
    """Find the rows that have an invalid byte in one of these columns."""
    for values in columns:
        yield mask(pc.match_substring(values.cast(pa.string()), UNDECODED)), Rejection(Reason.NOT_TEXT)
