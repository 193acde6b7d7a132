"""A listing names the data files that a path selects, without the markers, notes and unfinished files beside them."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import TYPE_CHECKING

from freshrank.errors import FreshrankError, InputError
from freshrank.storage.documents import digest
from freshrank.storage.location import Location, locate

if TYPE_CHECKING:
    import pyarrow as pa

# This maps a field's id or stored name to the name that its table now gives it, and to the same for its own fields.
Names = dict[int | str, tuple[str, "Names"]]
UNFINISHED = re.compile(r"\.(te?mp|in-?progress(\..*)?|partial|[a-z]+\.part|filepart|crdownload|_copying_)$", re.I)
# These never hold rows.
_NO_ROWS = re.compile(
    r"\.(metadata|meta|crc|md5|sha\d*(sum)?|checksum|done|ok|success|flag|lock|ctl|avsc|ddl|sql|md|ya?ml|html|pdf)$"
    r"|_\$folder\$$|^_?(success|done|completed?|finished|ready|(md5|sha\d+)sums|\.ds_store|thumbs\.db|desktop\.ini)$"
    r"|^_(common_)?metadata$|^_(started|committed)_",
    re.I,
)
_DESCRIPTION = (
    "manifest|schema|readme|metadata|licen[cs]e|checksums?|summary|notes|(?<![a-z])(files|info|stats|(row)?counts?)"
)
_NAMED_FOR_DESCRIPTION = re.compile(rf"({_DESCRIPTION})(?![a-z])(?!.*\.(parquet|orc|avro))", re.I)
_ONLY_DESCRIPTION = re.compile(rf"({_DESCRIPTION})(\.(json|txt|xml))?", re.I)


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


def sort_out(sizes: Mapping[Location, int], pattern: Location) -> tuple[list[Location], list[Location]]:
    """Return the data files, and the others that might hold rows. A name that the pattern spells out is data."""
    data, doubtful, unread = list[Location](), list[Location](), list[Location]()
    for file in sizes:
        if _is_unasked(_NO_ROWS, file, pattern):
            continue
        steps = zip_longest(file.parts, pattern.parts, fillvalue="")
        is_hidden = any(_is_hidden(name) and name[0] != step[:1] for name, step in steps)
        if is_hidden or _is_unasked(UNFINISHED, file, pattern):
            unread.append(file)
        else:
            (doubtful if _is_unasked(_NAMED_FOR_DESCRIPTION, file, pattern) else data).append(file)
    endings, largest = {_ending(file) for file in data}, max(map(sizes.__getitem__, data), default=0)
    descriptions = {
        file
        for file in doubtful
        if _ONLY_DESCRIPTION.fullmatch(file.name)
        or (_ending(file) not in endings and sizes[file] <= largest)
        or ("manifest" in file.name.lower() and _lists_files(file, data))
    }
    return [*data, *(file for file in doubtful if file not in descriptions)], [*unread, *descriptions]


def _is_hidden(name: str) -> bool:
    """As in Spark, a partition such as `_region=eu` is not hidden."""
    return name.startswith((".", "~$")) or (name.startswith("_") and "=" not in name)


def _is_unasked(kind: re.Pattern[str], file: Location, pattern: Location) -> bool:
    return bool(kind.search(file.name)) and not (len(file.parts) == len(pattern.parts) and kind.search(pattern.name))


def _lists_files(file: Location, data: Collection[Location]) -> bool:
    with file.open("rb") as content:
        start = content.read(4096)
    is_list = re.match(rb'\w+://|\{\s*"entries"', start)
    return bool(is_list) or any(len(other.name) > 5 and other.name.encode() in start for other in data)


def _ending(file: Location) -> str:
    _, *suffixes = file.name.lower().split(".")
    return next((suffix for suffix in reversed(suffixes) if suffix not in ("gz", "zst", "bz2", "lz4")), "")
