"""Tables that one task leaves for others, as Arrow files in the job's scratch folder."""

import os
import uuid
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
from filelock import FileLock

from freshrank.features.keys import compacted
from freshrank.logs.faults import whole
from freshrank.logs.ids import ENCODED
from freshrank.storage.location import Location
from freshrank.storage.transfers import filling


def spill(rows: pa.Table, scratch: Location, stem: str, compression: str | None = None) -> Location:
    """Each attempt at a task has names of its own, since a query may give it other rows."""
    name = f"{stem}-{uuid.uuid4().hex}.arrow"
    options = pa.ipc.IpcWriteOptions(compression=compression, use_threads=False)
    with filling(scratch) as folder:
        folder.mkdir(parents=True, exist_ok=True)
        with pa.ipc.new_file(folder / name, rows.schema, options=options) as file:
            file.write(rows)
    return scratch / name


def read_spill(file: Location, columns: Sequence[str] | None = None) -> pa.Table:
    with pa.memory_map(str(file)) if isinstance(file, Path) else file.open("rb") as content:
        fields = list(map(pa.ipc.open_file(content).schema.get_field_index, columns or ()))
        options = pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False)
        rows = pa.ipc.open_file(content, options=options).read_all()
    return rows.select(columns) if columns else rows


def local_copy(file: Location) -> Path:
    """The tasks of an executor share one download, in a folder that Spark removes when the job ends."""
    if isinstance(file, Path):
        return file
    copy = Path(os.environ["SPARK_LOCAL_DIRS"].split(",")[0], file.name)
    with FileLock(copy.with_suffix(".lock")):
        if not copy.exists():
            file.download(copy.with_suffix(".part"))
            copy.with_suffix(".part").rename(copy)
    return copy


def with_small_dictionaries(rows: pa.Table) -> pa.Table:
    """Later steps look at each entry of a dictionary, so one that is large for its rows loses the unused ones."""
    columns = map(whole, rows.columns)
    small = [compacted(c) if c.type == ENCODED and 8 * len(c.dictionary) > len(c) else c for c in columns]
    return pa.table(small, rows.column_names)
