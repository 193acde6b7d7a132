"""What one revision of one day holds, and the check that its files are still those."""

from collections.abc import Sequence
from pathlib import Path

from isal import isal_zlib

from freshrank.errors import PermanentError
from freshrank.periods import Period
from freshrank.records.moments import Moments
from freshrank.records.schema import Schema
from freshrank.storage import Document, Value

MANIFEST = "manifest.json"
# A day that has to be cut anew numbers its slices from the next multiple of this.
SLICES_A_CUT = 10_000


class File(Value):
    name: str
    size: int
    crc32: int

    @classmethod
    def of(cls, path: Path) -> "File":
        crc = 0
        with path.open("rb") as file:
            while chunk := file.read(1 << 20):
                crc = isal_zlib.crc32(chunk, crc)
        return cls(name=path.name, size=path.stat().st_size, crc32=crc)


class Shard(Value):
    records: File
    key_counts: File
    sample: File
    rows: int
    positives: list[int]
    moments: Moments
    missing: list[int]  # rows without a value, for each categorical feature and then each list
    segments: list[dict[str, int]]  # for each segment column, the rows of its commonest values


class Slice(Value):
    """A stretch of a day, shuffled inside. The unit that is learnt or held out."""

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

    def path(self, records: Path, file: File) -> Path:
        return records / self.day / self.revision / file.name

    def only(self, shard: Shard) -> "Slice":
        return self.model_copy(update={"shards": [shard]})

    def verify(self, records: Path) -> None:
        """Raise, naming the file, unless every file is as it was published."""
        files = {self.path(records, f): f for s in self.shards for f in (s.records, s.key_counts, s.sample)}
        missing = [path for path in files if not path.is_file()]
        if missing:
            found = len(files) - len(missing)
            raise self._damaged(missing[0], f"is missing (slice {self.index} has {found} of its {len(files)} files)")
        for path, published in files.items():
            actual = File.of(path)
            if actual.size != published.size:
                raise self._damaged(path, f"has {actual.size:,} bytes where {published.size:,} were written")
            if actual.crc32 != published.crc32:
                raise self._damaged(path, "does not match its checksum")

    def _damaged(self, path: Path, problem: str) -> PermanentError:
        return PermanentError(
            f"The records of {self.day} are damaged: {path.name} {problem}. "
            f"Delete {path.parent} and run again, which extracts that day anew."
        )


def some_shards(slices: Sequence[Slice], most: int) -> list[Slice]:
    """Shards spread evenly over the slices, each as a slice of its own."""
    shards = [(part, shard) for part in slices for shard in part.shards]
    count = min(most, len(shards))
    return [Slice.only(*shards[(2 * at + 1) * len(shards) // (2 * count)]) for at in range(count)]


class Manifest(Document):
    day: Period
    revision: str
    columns: Schema
    rejected: dict[str, int]  # by reason
    slices: list[Slice]  # oldest first

    @property
    def kept(self) -> int:
        return sum(part.rows for part in self.slices)

    @property
    def read_rows(self) -> int:
        return self.kept + sum(self.rejected.values())
