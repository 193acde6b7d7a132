"""Reads a text file as blocks of whole lines. Libraries tell its compression and its encoding from its content."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import closing
from itertools import chain, islice

import chardet
import filetype
import pyarrow as pa

from freshrank.errors import InputError
from freshrank.spec.limits import LINE_BYTES
from freshrank.storage.location import Location

HEAD_LINES = 500
BLOCK_BYTES = 1 << 20
# A byte that is not valid in the file's encoding is decoded to one of these, so that only its own row is lost.
UNDECODED = re.compile("[\ud800-\udfff]")
_CODECS = {"gz": "gzip", "zst": "zstd", "lz4": "lz4", "bz2": "bz2"}
_UNNAMED = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
_GUESSED = (*_UNNAMED, "gb18030", "cp932", "cp949", "big5hkscs", "cp1251")


def compression_of(file: Location) -> str | None:
    with file.open("rb") as content:
        return _CODECS.get(filetype.guess_extension(content.read(64) or b"\0"))


def blocks(file: Location, encoding: str | None, start: int = 0, stop: int | None = None) -> Iterator[str]:
    """Yield the text in this range of bytes. Each block holds whole lines, and each line ends in one line feed."""
    pending = ""
    for text in _decoded(file, encoding, _chunks(file, start, stop)):
        lines, end, pending = (pending + text).rpartition("\n")
        if max(len(pending), lines.find("\n") if "\n" in lines else len(lines)) > LINE_BYTES:
            raise InputError(f"{file} has a line of over {LINE_BYTES >> 20} MiB. Put one row on each line.")
        if end:
            yield _without_marks(lines + end)
    if pending:
        yield _without_marks(pending + "\n")


def head(file: Location, encoding: str | None) -> list[str]:
    with closing(blocks(file, encoding)) as found:  # type: ignore[type-var]
        return list(islice(chain.from_iterable(block.split("\n")[:-1] for block in found), HEAD_LINES))


def guessed_encoding(file: Location) -> str | None:
    """Return the encoding of the file's start, if it is one that a spec has to name."""
    with closing(_chunks(file, 0, None)) as chunks:  # type: ignore[type-var]
        found = next(filter(None, map(_detected, islice(chunks, 32))), None)
    return None if found in _UNNAMED else found


def _chunks(file: Location, start: int, stop: int | None) -> Iterator[bytes]:
    with file.open("rb") as content:
        content.seek(start)
        stream = pa.input_stream(content, compression=compression_of(file))
        while chunk := stream.read(BLOCK_BYTES if stop is None else min(BLOCK_BYTES, stop - start)):
            start += len(chunk)
            yield chunk


def _decoded(file: Location, encoding: str | None, chunks: Iterator[bytes]) -> Iterator[str]:
    """Decode the chunks. Unless the encoding is named, it is that of the first chunk that is not plain ASCII."""
    newlines, decoder = io.IncrementalNewlineDecoder(None, translate=True), None
    for chunk in chunks:
        if decoder is None and (name := encoding or _detected(chunk)):
            if not (encoding or name in _UNNAMED):
                raise InputError(
                    f"{file} is not in UTF-8, UTF-16 or Windows Latin-1. Name its encoding in `encoding` "
                    f"(logs.encoding, for the logs); it looks like {name}."
                )
            decoder = codecs.getincrementaldecoder(name)("surrogateescape")
        yield newlines.decode(decoder.decode(chunk) if decoder else chunk.decode())
    yield newlines.decode(decoder.decode(b"", final=True) if decoder else "", final=True)


def _detected(chunk: bytes) -> str | None:
    if chunk.isascii() and b"\0" not in chunk[:4]:
        return None
    # Among digits and ids, the few words that tell legacy encodings apart would count for nothing.
    words = dict.fromkeys(re.findall(rb"(?<![A-Za-z])[A-Za-z]*+[\x80-\xff][A-Za-z\x80-\xff]*+(?!\Z)", chunk))
    sample = chunk if b"\0" in chunk[:64] else b" ".join(words)
    # Latin-1 has too few accents in a row for this, and chardet would take its capitals for Chinese.
    names = _GUESSED if re.search(rb"(?:[\x80-\xff][@-\xff]){3}|[\x80-\xff]{4}", sample) else _UNNAMED
    return codecs.lookup(chardet.detect(sample[:20_000], include_encodings=names)["encoding"] or "utf-8").name


def _without_marks(text: str) -> str:
    """Remove byte order marks, of which files that were concatenated have several."""
    return text.replace("\n\ufeff", "\n").removeprefix("\ufeff")
