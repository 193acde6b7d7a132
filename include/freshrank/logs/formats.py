"""Tells a file's format, and opens it with the reader for that."""

from pathlib import Path

from freshrank.errors import InputError
from freshrank.logs import text
from freshrank.logs.binary_files import AvroFile, OrcFile, ParquetFile
from freshrank.logs.csv_files import CsvFile
from freshrank.logs.files import LogFile, naming
from freshrank.logs.json_files import JsonFile
from freshrank.logs.wanted import Wanted
from freshrank.spec.logs import Table
from freshrank.storage.location import Location

_BY_NAME = {"tsv": "csv", "ndjson": "jsonl"} | {kind: kind for kind in ("parquet", "csv", "jsonl", "orc", "avro")}
_BY_START = {b"PAR1": "parquet", b"Obj\x01": "avro"}


def format_of(file: Location, encoding: str | None = None) -> str:
    """Return the file's format, going by its extension or, failing that, by its first bytes."""
    for suffix in reversed(Path(file.name.lower()).suffixes):
        if suffix[1:] in _BY_NAME:
            return _BY_NAME[suffix[1:]]
    with naming(file, "logs"):
        with file.open("rb") as content:
            start = content.read(64)
        if start[:4] in _BY_START:
            return _BY_START[start[:4]]
        if start.startswith(b"ORC") and b"\0" in start:
            return "orc"
        first = next(filter(None, map(str.strip, text.head(file, encoding or text.guessed_encoding(file)))), "")
    if "\0" in first:
        raise InputError(
            f"{file} is not Parquet, ORC, Avro, CSV or JSON lines. Convert it, or leave it out of the path."
        )
    return "jsonl" if first == "[" or first.startswith(("{", "[{")) else "csv"


def open_file(file: Location, kind: str, table: Table, wanted: Wanted) -> LogFile:
    with naming(file, kind):
        if kind == "csv":
            return CsvFile.of(file, table, wanted.names)
        if kind == "jsonl":
            return JsonFile.of(file, table.encoding, wanted)
        return OrcFile.of(file) if kind == "orc" else AvroFile.of(file) if kind == "avro" else ParquetFile.of(file)
