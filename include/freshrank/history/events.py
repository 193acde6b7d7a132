"""Stores events and snapshots as Parquet: a folder for each feature, and in it a file for each range of keys."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from urllib.parse import quote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from freshrank.errors import DamagedError, error_summary
from freshrank.features.keys import Keys
from freshrank.logs.arrays import integers
from freshrank.storage.documents import Document
from freshrank.storage.files import staged_file
from freshrank.storage.location import Location

# Every table of events, and every snapshot, has the key and the ids that it was made of.
KEY, IDS, TIME = "key", "ids", "time"
TIMESTAMP = pa.timestamp("us", "UTC")
Positions = NDArray[np.intp]
Span = tuple[int, int]
CONTENTS = "contents.json"


class Contents(Document):
    ranges: int  # a power of two
    since: int  # no event is earlier; in microseconds since 1970
    until: int  # all events are earlier; for a snapshot, its cutoff
    rows: dict[str, int]  # of each feature
    keys: dict[str, int]  # distinct ones


@dataclass(frozen=True)
class Stored:
    """The events of one period, or a snapshot."""

    folder: Location
    contents: Contents

    @classmethod
    def open(cls, folder: Location) -> Self:
        try:
            return cls(folder, Contents.read(folder / CONTENTS))
        except DamagedError as error:
            raise DamagedError(f"{error} {_remedy(folder)}") from None

    def only(self, features: Collection[str]) -> Self:
        rows = {name: count for name, count in self.contents.rows.items() if name in features}
        return type(self)(self.folder, self.contents.model_copy(update={"rows": rows}))

    def overlaps(self, spans: Iterable[Span]) -> bool:
        return any(start < self.contents.until and self.contents.since < stop for start, stop in spans)

    def read(self, feature: str, number: int = 0, ranges: int = 1, columns: list[str] | None = None) -> pa.Table:
        """Read a feature's rows whose keys are in one of so many ranges, in the order of their keys."""
        stored = self.contents.ranges
        files = range(number * stored // ranges, ((number + 1) * stored - 1) // ranges + 1)
        rows = pa.concat_tables(self._read_file(_name(feature, at), columns) for at in files)
        return rows.filter(range_of(integers(rows, KEY), ranges) == number) if ranges > stored else rows

    def _read_file(self, name: str, columns: list[str] | None) -> pa.Table:
        try:
            content = pa.BufferReader((self.folder / name).read_bytes())
        except FileNotFoundError:
            raise DamagedError(f"{self.folder / name} is missing. {_remedy(self.folder)}") from None
        try:
            return pq.ParquetFile(content, page_checksum_verification=True).read(columns)
        except (OSError, pa.ArrowInvalid) as error:
            problem = f"{self.folder / name} is damaged ({error_summary(error)})."
            raise DamagedError(f"{problem} {_remedy(self.folder)}") from None


def write_range(rows: pa.Table, folder: Path, feature: str, number: int) -> None:
    with staged_file(folder / _name(feature, number)) as attempt:
        pq.write_table(rows, attempt, use_dictionary=False, write_statistics=False, write_page_checksum=True)


def range_of(keys: Keys, ranges: int) -> NDArray[np.int64]:
    return np.asarray(((keys >> 32) + (1 << 31)) * ranges >> 32)


def _name(feature: str, number: int) -> str:
    return f"{quote(feature, safe='').replace('.', '%2E')}/{number:05}.parquet"


def _remedy(folder: Location) -> str:
    return f"Delete {folder} and run the day again from its start, which makes it anew from the logs within history."
