"""Tells whether a file is Parquet, CSV or JSON lines."""

from pathlib import Path

from freshrank.errors import InputError
from freshrank.logs.text import TextFile
from freshrank.storage.location import Location

_BY_NAME = {".parquet": "parquet", ".csv": "csv", ".tsv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl"}


def format_of(file: Location) -> str:
    """Return the file's format, going by its extension or, failing that, by its first bytes."""
    for suffix in reversed(Path(file.name.lower()).suffixes):
        if suffix in _BY_NAME:
            return _BY_NAME[suffix]
    with file.open("rb") as content:
        if content.read(4) == b"PAR1":
            return "parquet"
    first = next(filter(None, map(str.strip, TextFile.of(file).head())), "")
    if first in ("[", "{") or first.startswith("[{"):
        raise InputError(f"{file} is one JSON document. Write an object on each line, as `jq -c '.[]'` does.")
    if "\0" in first:
        raise InputError(f"{file} is not Parquet, CSV or JSON lines. Convert it, or leave it out of the path.")
    return "jsonl" if first.startswith("{") else "csv"
