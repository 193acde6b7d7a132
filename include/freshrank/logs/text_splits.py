"""Cuts a large text file into splits that tasks can read side by side."""

from itertools import pairwise

from freshrank.logs import files, text
from freshrank.logs.files import Split
from freshrank.spec.limits import LINE_BYTES
from freshrank.storage.location import Location


def text_splits(file: Location, size: int, encoding: str | None, quoted: bool) -> list[Split]:
    """Cut at line ends. If fields may be `quoted`, the file is read through, so that no cut falls inside quotes."""
    if size <= files.SPLIT_BYTES or encoding or text.compression_of(file):
        return [Split()]
    starts, quotes, at = [(0, 0)], 0, 0
    with file.open("rb") as content:
        if b"\0" in content.read(4):  # UTF-16
            return [Split()]
        for block in range(files.SPLIT_BYTES, size, files.SPLIT_BYTES):
            content.seek(block - 1)
            end = block - 1
            while end < block + LINE_BYTES and (chunk := content.read(1 << 16)) and b"\n" not in chunk:
                end += len(chunk)
            end += chunk.find(b"\n") + 1
            if b"\n" not in chunk or not at < end < size:
                continue
            content.seek(at)
            quotes, at = quotes + (content.read(end - at).count(b'"') if quoted else 0), end
            starts += [] if quotes % 2 else [(block, end)]
    return [Split(block, start, stop) for (block, start), (_, stop) in pairwise([*starts, (size, size)])]
