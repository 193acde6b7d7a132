"""Recognises Delta and Iceberg tables by their metadata. A table's folder also holds rows that it no longer has."""

import re
from functools import lru_cache
from itertools import pairwise

from freshrank.errors import FreshrankError, InputError, error_summary
from freshrank.logs.listing import Listing, read_error
from freshrank.storage.location import Location, Remote, files_under

_DELTA_LOG = "_delta_log"
_ICEBERG_STATE = re.compile(r"/metadata/[^/]*\.metadata\.json(\.gz)?$")
# Hudi's own files, and its data files, which are named for their group, their writer and their commit.
_HUDI = re.compile(r"/\.hoodie(/|$|_partition_metadata)|_\d+-\d+-\d+_\d{14,17}\.(parquet|orc)$")


def is_metadata(file: Location) -> bool:
    """Say whether the file shows that its folder is a Delta or Iceberg table's, and refuse one of Hudi's."""
    if _HUDI.search(path := str(file)):
        raise InputError(
            f"{file} belongs to an Apache Hudi table, whose folders also hold old versions of its rows. "
            "freshrank cannot read Hudi's files. Query the table through Spark's catalog in logs.sql, or export it."
        )
    return f"/{_DELTA_LOG}/" in path or bool(_ICEBERG_STATE.search(path))


def possible_tables(place: Location) -> list[Location]:
    """List the folders that may be this path's table: the path itself, and those above its partitions and patterns."""
    upward: list[Location] = [place, *place.parents]
    roots = [above for below, above in pairwise(upward) if re.search(r"[=*?]|^data$", below.name)]
    return [root for root in (place, *roots) if not re.search(r"[*?{]", str(root))]


def table_at(place: Location) -> Listing | None:
    """List the table that has this folder, or the version of an Iceberg table that this metadata file describes."""
    if _ICEBERG_STATE.search(str(place)):
        return _read(place.parents[1], ((place, 0, 0),))
    for folder in (place / name for name in (_DELTA_LOG, "metadata", ".hoodie") if (place / name).exists()):
        is_metadata(folder)
        stats = [(file, entry.size, entry.modified_ns) for file, entry in files_under(folder) if is_metadata(file)]
        if stats:
            return _read(place, tuple(sorted(stats, key=str)))
    return None


@lru_cache(maxsize=8)
def _read(root: Location, metadata: tuple[tuple[Location, int, int], ...]) -> Listing:
    """The result is cached by the metadata's files, since a waiting run looks at the table each minute."""
    kind = "Delta" if _DELTA_LOG in metadata[0][0].parts else "Iceberg"
    try:
        if kind == "Delta":
            from freshrank.logs import delta

            return delta.read_table(root)
        from freshrank.logs import iceberg

        return iceberg.read_table(root, [file for file, _, _ in metadata])
    except FreshrankError:
        raise
    except Exception as error:
        message = f"Cannot read the {kind} table at {root}: {error_summary(error).rstrip('.')}. Check that it is whole."
        raise read_error(message, isinstance(root, Remote)) from None
