"""A listing names the data files that a path selects, whether they lie in folders or make up a table."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from freshrank.errors import FreshrankError, InputError
from freshrank.storage.documents import digest
from freshrank.storage.location import Location, locate

if TYPE_CHECKING:
    import pyarrow as pa

# This maps a field's id or stored name to the name that its table now gives it, and to the same for its own fields.
Names = dict[int | str, tuple[str, "Names"]]


@dataclass(frozen=True)
class DataFile:
    """Only a table knows more of a file than its size and when it was written."""

    size: int
    written_ns: int  # or added to its table, which is when its rows became known
    format: str = ""
    constants: Mapping[str, "pa.Scalar"] = field(default_factory=dict)  # the columns that are not in the file
    partition: Mapping[str, str] = field(default_factory=dict)  # as the names of its folders would give it
    deleted: "pa.Array | None" = None  # the positions of deleted rows


@dataclass(frozen=True)
class TableVersion:
    format: str
    version: str
    names: Names
    partitioned_by: list[str]


@dataclass(frozen=True)
class Listing:
    path: str
    entries: Mapping[Location, DataFile] = field(default_factory=dict)
    depth: int = 0  # how many steps of a file's path are the listing's own
    table: TableVersion | None = None
    unread: Mapping[Location, DataFile] = field(default_factory=dict)  # passed over, though they might hold rows

    @property
    def files(self) -> list[Location]:
        return list(self.entries)

    @property
    def size(self) -> int:
        return sum(entry.size for entry in self.entries.values())

    @property
    def modified(self) -> float:
        return max(map(self.written, self.entries), default=0)

    def written(self, file: Location) -> float:
        """Return the Unix time at which the file's rows became known."""
        return self.entries[file].written_ns / 1e9

    @property
    def fingerprint(self) -> str:
        """Return a name that changes when the rows may have. A table never rewrites a file, but deletes from it."""
        if not self.table:
            return digest([(file, entry.size, entry.written_ns) for file, entry in self.entries.items()])
        stats = [
            (file, entry.size, entry.deleted is not None and digest(entry.deleted.to_pylist()))
            for file, entry in self.entries.items()
        ]
        return digest(stats, str(self.table.names))

    @property
    def remark(self) -> str:
        """Return sentences to add to a message, which name the files that were passed over."""
        largest = sorted(self.unread, key=lambda file: -self.unread[file].size)
        names = ", ".join(map(str, largest[:5])) + f" and {len(largest) - 5:,} more" * (len(largest) > 5)
        return (
            f" These files were taken for hidden, unfinished or descriptive ones, and are not read: {names}. "
            "If one holds rows, rename it."
        ) * bool(names)

    def only(self, files: Iterable[Location]) -> "Listing":
        return replace(self, entries={file: self.entries[file] for file in files}, unread={})


def located(path: str) -> Location:
    """Locate a path from a table's metadata, where a local one may begin with `file:` or `file://`."""
    return locate(re.sub(r"^file:(//(localhost)?)?(?=/)", "", path))


def unsupported(root: Location, feature: str) -> InputError:
    return InputError(
        f"The table at {root} uses {feature}, which freshrank cannot read. Query it through Spark's catalog in "
        "logs.sql, or rewrite it without that."
    )


def read_error(message: str, on_a_server: bool) -> FreshrankError:
    """Make the error for an unreadable file. It is retryable on a server, where an outage looks the same."""
    return FreshrankError(f"{message} If it is sound, check its server.") if on_a_server else InputError(message)
