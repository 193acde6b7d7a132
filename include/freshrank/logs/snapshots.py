"""A snapshot is what a Delta or Iceberg table consists of at one version."""

import re
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

from freshrank.errors import InputError
from freshrank.storage.location import Location, locate

if TYPE_CHECKING:
    import pyarrow as pa

# This maps a field's id or stored name to the name that its table now gives it, and to the same for its own fields.
Names = dict[int | str, tuple[str, "Names"]]


@dataclass(frozen=True)
class TableFile:
    size: int
    modified_ns: int
    format: str
    constants: dict[str, "pa.Scalar"]  # the columns that are not in the file
    partition: dict[str, str] = field(default_factory=dict)  # as the names of its folders would give it
    deleted: "pa.Array | None" = None  # the positions of deleted rows


@dataclass(frozen=True)
class Snapshot:
    format: str
    version: str
    names: Names
    partitioned_by: list[str]
    files: dict[Location, TableFile]

    def matching(self, below: list[str], path: str) -> dict[Location, TableFile]:
        """Return the files that the rest of a path selects. A step such as `dt=2026-01-03` selects by partition."""
        wanted = dict(step.split("=", 1) for step in below if "=" in step)
        everywhere = set(self.partitioned_by).intersection(*(entry.partition for entry in self.files.values()))
        if unknown := wanted.keys() - everywhere:
            raise InputError(
                f"The table of {path} is not partitioned by {min(unknown)}, or not all of it is. "
                "End the path at its own folder, and name the time column in logs.time."
            )
        name = below[-1] if below and "." in below[-1] and "=" not in below[-1] else "*"
        return {
            file: entry
            for file, entry in self.files.items()
            if all(fnmatchcase(entry.partition.get(key, ""), value) for key, value in wanted.items())
            and fnmatchcase(file.name, name)
        }


def located(path: str) -> Location:
    """Locate a path from a table's metadata, where a local one may begin with `file:` or `file://`."""
    return locate(re.sub(r"^file:(//(localhost)?)?(?=/)", "", path))


def unsupported(root: Location, feature: str) -> InputError:
    return InputError(
        f"The table at {root} uses {feature}, which freshrank cannot read. Query it through Spark's catalog in "
        "logs.sql, or rewrite it without that."
    )
