"""A manifest lists the files of one revision of a day, with the checksums by which they are verified."""

import math
from collections.abc import Iterable, Sequence
from itertools import groupby
from operator import not_
from pathlib import Path
from typing import Protocol

from isal import isal_zlib
from pydantic import Field

from freshrank.errors import PermanentError
from freshrank.periods import Period
from freshrank.records.schema import Schema
from freshrank.storage.documents import Document, Json, Value
from freshrank.storage.location import Location, Remote

MANIFEST = "manifest.json"
# A day that has to be cut anew numbers its slices from the next multiple of this.
SLICES_A_CUT = 10_000
SAMPLED_ROWS, SAMPLED_SHARDS = 500_000, 1000


class Moments(Value):
    """Sums over finite values, one for each numeric feature. They merge by addition."""

    count: list[float]
    total: list[float]
    squares: list[float]

    @classmethod
    def merge(cls, parts: Iterable["Moments"]) -> "Moments":
        each_sum = zip(*((part.count, part.total, part.squares) for part in parts), strict=True)
        count, total, squares = ([sum(feature) for feature in zip(*sums, strict=True)] for sums in each_sum)
        return cls(count=count, total=total, squares=squares)


def revision_of(delivery: str, history: str) -> str:
    """Name records that depend on earlier days as well as on their own rows. Others are named by `delivery` alone."""
    return f"{delivery}-{history}"


def delivery_of(revision: str) -> str:
    """Return the part of a revision's name that is the digest of the day's own rows."""
    return revision.partition("-")[0]


class Records(Protocol):
    """Locates the folder of each revision of each day. A local folder with DAY/REVISION below it will do."""

    def joinpath(self, day: Period, revision: str, /) -> Location: ...


class File(Value):
    name: str
    size: int
    crc32: int

    @classmethod
    def of(cls, path: Location) -> "File":
        size, crc = 0, 0
        with path.open("rb") as file:
            while chunk := file.read(4 << 20):
                size, crc = size + len(chunk), isal_zlib.crc32(chunk, crc)
        return cls(name=path.name, size=size, crc32=crc)


class Shard(Value):
    records: File
    key_counts: File
    sample: File
    rows: int
    lookups: int  # of table rows, by all its samples
    positives: list[int]
    unknown: list[int] = Field([], exclude_if=not_)  # for each label, the rows in which it is null, if any is
    moments: Moments
    missing: list[int]  # rows without a value, for each categorical feature and then each list
    segments: list[dict[str, int]]  # for each segment column, the rows of its commonest values
    served: File | None = Field(None, exclude_if=not_)  # where the logs name the version that scored each row
    fingerprints: File | None = Field(None, exclude_if=not_)  # by which later days find their copies of these rows
    content: int | None = Field(None, exclude_if=not_)  # the sum of its rows' hashes


class Slice(Value):
    """A slice is a span of time within a day, whose rows are shuffled. It is learnt or held out as a whole."""

    day: Period
    index: int
    revision: str
    shards: list[Shard]

    @property
    def id(self) -> str:
        return f"{self.day}/{self.index:02}"

    @property
    def rows(self) -> int:
        return sum(shard.rows for shard in self.shards)

    def positives(self, label: int = 0) -> int:
        return sum(shard.positives[label] for shard in self.shards)

    def known(self, label: int = 0) -> int:
        """Count the rows in which the label is true or false."""
        return self.rows - sum(shard.unknown[label] for shard in self.shards if shard.unknown)

    def path(self, records: Records, file: File) -> Location:
        return records.joinpath(self.day, self.revision) / file.name

    def only(self, shard: Shard) -> "Slice":
        return self.model_copy(update={"shards": [shard]})

    def verify(self, records: Records) -> None:
        """Raise, naming the file, unless all are as published. Remote records are summed as they are downloaded."""
        files = [file for shard in self.shards for file in (shard.records, shard.key_counts, shard.sample)]
        if isinstance(place := records.joinpath(self.day, self.revision), Remote):
            sizes = {path.name: entry.size for path, entry in place.files().items()}
        else:
            sizes = {file.name: (place / file.name).stat().st_size for file in files if (place / file.name).is_file()}
        if missing := [file for file in files if file.name not in sizes]:
            count = f"slice {self.index} has {len(files) - len(missing)} of its {len(files)} files"
            raise self._damaged(records, missing[0], f"is missing ({count})")
        for file in files:
            listed = file.model_copy(update={"size": sizes[file.name]})
            self._compare(records, file, listed if isinstance(place, Remote) else File.of(place / file.name))

    def download(self, records: Records, file: File, target: Path) -> None:
        try:
            Remote.parse(str(self.path(records, file))).download(target)
        except FileNotFoundError:
            raise self._damaged(records, file, "is missing") from None
        self._compare(records, file, File.of(target))

    def read(self, records: Records, file: File) -> bytes:
        try:
            content = self.path(records, file).read_bytes()
        except FileNotFoundError:
            raise self._damaged(records, file, "is missing") from None
        self._compare(records, file, File(name=file.name, size=len(content), crc32=isal_zlib.crc32(content)))
        return content

    def _compare(self, records: Records, published: File, actual: File) -> None:
        if actual.size != published.size:
            raise self._damaged(records, published, f"has {actual.size:,} bytes where {published.size:,} were written")
        if actual.crc32 != published.crc32:
            raise self._damaged(records, published, "does not match its checksum")

    def _damaged(self, records: Records, file: File, problem: str) -> PermanentError:
        return PermanentError(
            f"The records of {self.day} are damaged: {file.name} {problem}. "
            f"Delete {records.joinpath(self.day, self.revision)} and run again, which extracts that day anew."
        )


def by_shard(slices: Iterable[Slice]) -> list[Slice]:
    """Cut slices into pieces of one shard each, in order."""
    return [part.only(shard) for part in slices for shard in part.shards]


def joined(pieces: Iterable[Slice]) -> list[Slice]:
    """Merge neighbouring pieces of the same slice into one."""
    runs = (list(run) for _, run in groupby(pieces, lambda piece: (piece.id, piece.revision)))
    return [run[0].model_copy(update={"shards": [shard for piece in run for shard in piece.shards]}) for run in runs]


def some_shards(slices: Sequence[Slice], most: int) -> list[Slice]:
    """Pick up to `most` shards, spread evenly over the slices, and return each as a slice of its own."""
    shards = [(part, shard) for part in slices for shard in part.shards]
    count = min(most, len(shards))
    return [Slice.only(*shards[(2 * at + 1) * len(shards) // (2 * count)]) for at in range(count)]


class Manifest(Document):
    format: int = 2  # Its records may have `planes`.
    day: Period
    revision: str
    columns: Schema
    rejected: dict[str, int]  # by reason
    filtered: int = 0  # by `logs.where`
    duplicates: int = 0
    suspected_copies: float = 0  # the share of the kept rows that seem to have a copy among them
    # By reason and label, the rejected rows in which the label is true, and those in which it is known.
    rejected_labels: dict[str, dict[str, tuple[int, int]]] = {}
    as_served: list[str] = []  # the features whose values in the served copy of a table differ from the newest
    files: list[int] = []  # a digest of each logged file's rows
    slices: list[Slice]  # oldest first
    reader: int = 1  # the READER_VERSION that read the logs

    @classmethod
    def upgrade(cls, content: Json) -> Json:
        return content

    @property
    def kept(self) -> int:
        return sum(part.rows for part in self.slices)

    @property
    def read_rows(self) -> int:
        return self.kept + self.filtered + self.duplicates + sum(self.rejected.values())


def sample_of(slices: Sequence[Slice], rows: int = SAMPLED_ROWS) -> list[Slice]:
    """Pick shards from all over the slices that have about so many rows together."""
    shards, total = sum(len(part.shards) for part in slices), sum(part.rows for part in slices)
    return some_shards(slices, min(math.ceil(shards * rows / max(total, 1)), SAMPLED_SHARDS))
