"""Recognises Delta and Iceberg tables by their metadata. A table's folder also holds rows that it no longer has."""

import re
from functools import lru_cache
from itertools import pairwise

from freshrank.errors import FreshrankError, InputError, error_summary
from freshrank.logs.listing import files_under, read_error
from freshrank.logs.snapshots import Snapshot
from freshrank.storage.location import Location, Remote, locate

_DELTA_LOG, _ICEBERG_ENDS = "_delta_log", (".metadata.json", ".metadata.json.gz")
# Hudi's own files, and its data files, which are named for their group, their writer and their commit.
_HUDI = re.compile(r"/\.hoodie(/|$|_partition_metadata)|_\d+-\d+-\d+_\d{14,17}\.(parquet|orc)$")


def is_metadata(file: Location) -> bool:
    """Say whether the file shows that its folder is a Delta or Iceberg table's."""
    iceberg = file.name.endswith(_ICEBERG_ENDS) and file.parts[-2:-1] == ("metadata",)
    return iceberg or _DELTA_LOG in file.parts


def refuse_hudi(file: Location) -> None:
    if _HUDI.search(str(file)):
        raise InputError(
            f"{file} belongs to an Apache Hudi table, whose folders also hold old versions of its rows. "
            "freshrank cannot read Hudi's files. Query the table through Spark's catalog in logs.sql, or export it."
        )


def find_table(path: str) -> tuple[Snapshot, int] | None:
    """Return the table that the path is in, and how many steps of the path lead to the table's folder."""
    place = locate(path)
    if is_metadata(place) and place.name.endswith(_ICEBERG_ENDS):
        return _snapshot(place.parents[1], ((place, 0, 0),)), len(place.parts)
    # The table's folder is the path itself, or is above its partitions and patterns.
    upward: list[Location] = [place, *place.parents]
    roots = [place, *(above for below, above in pairwise(upward) if _is_inside(below))]
    for root in (root for root in roots if not re.search(r"[*?{]", str(root))):
        for folder in (root / name for name in (_DELTA_LOG, "metadata", ".hoodie") if (root / name).exists()):
            refuse_hudi(folder)
            if found := [stat for stat in files_under(folder) if is_metadata(stat[0])]:
                return _snapshot(root, tuple(sorted(found, key=str))), len(root.parts)
    return None


def _is_inside(place: Location) -> bool:
    return place.name == "data" or bool(re.search(r"[=*?]", place.name))


@lru_cache(maxsize=8)
def _snapshot(root: Location, metadata: tuple[tuple[Location, int, int], ...]) -> Snapshot:
    """Read a table's state. It is cached by its metadata files, since it is asked for once for each day."""
    kind = "Delta" if _DELTA_LOG in metadata[0][0].parts else "Iceberg"
    try:
        if kind == "Delta":
            from freshrank.logs import delta

            return delta.read_snapshot(root)
        from freshrank.logs import iceberg

        return iceberg.read_snapshot(root, [file for file, _, _ in metadata])
    except FreshrankError:
        raise
    except Exception as error:
        message = f"Cannot read the {kind} table at {root}: {error_summary(error).rstrip('.')}. Check that it is whole."
        raise read_error(message, isinstance(root, Remote)) from None
