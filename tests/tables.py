"""Writes Delta and Iceberg tables with their own libraries."""

import json
import struct
import zlib
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from deltalake import DeltaTable, write_deltalake
from pyarrow.fs import LocalFileSystem
from pyiceberg import manifest
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.io.pyarrow import PyArrowFile, PyArrowFileIO
from pyiceberg.typedef import Record

from tests.builders import DAY


def rows(day, numbers):
    noon = datetime.fromisoformat(day).replace(hour=12, tzinfo=UTC)
    return pa.Table.from_pylist(
        [
            {"user": f"u{n % 7}", "n": n, "clicked": int(n % 7 < 3), "at": noon + timedelta(seconds=n), "dt": day}
            for n in numbers
        ]
    )


class Delta:
    def __init__(self, folder, partitioned=False):
        self.path, self._by = str(folder / "a table"), ["dt"] if partitioned else None

    def append(self, table):
        write_deltalake(self.path, table, mode="append", partition_by=self._by)

    def delete(self, condition):
        DeltaTable(self.path).delete(condition)

    def overwrite(self, table, condition):
        write_deltalake(self.path, table, mode="overwrite", predicate=condition)

    def delete_by_vector(self, positions, spelt=lambda path: path):
        """Delete rows of the first file as Spark does, naming that file as `spelt` says. delta-rs only reads these."""
        log = Path(self.path, "_delta_log")
        first = map(json.loads, (log / f"{0:020}.json").read_text().splitlines())
        added = next(action["add"] for action in first if "add" in action)
        count = len(positions)  # Delta's mark, and then a roaring bitmap with one container.
        bitmap = struct.pack(f"<IQIIIHHI{count}H", 1681511377, 1, 0, 12346, 1, 0, count - 1, 16, *positions)
        stored = struct.pack(f">BI{len(bitmap)}sI", 1, len(bitmap), bitmap, zlib.crc32(bitmap))
        (file := log.parents[1] / "deleted.bin").write_bytes(stored)
        vector = {"storageType": "p", "pathOrInlineDv": file.as_uri(), "offset": 1}
        vector |= {"sizeInBytes": len(bitmap), "cardinality": count}
        features = dict.fromkeys(("readerFeatures", "writerFeatures"), ("deletionVectors",))
        actions = [
            {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}},
            {"remove": {"path": added["path"], "dataChange": True}},
            {"add": added | {"path": spelt(added["path"]), "deletionVector": vector}},
        ]
        (log / f"{1:020}.json").write_text("\n".join(map(json.dumps, actions)))

    def compact(self):
        assert DeltaTable(self.path).optimize.compact()["numFilesRemoved"]

    def read(self):
        return DeltaTable(self.path).to_pyarrow_table()

    def version(self):
        return str(DeltaTable(self.path).version())


class Staging(PyArrowFileIO):
    def new_input(self, location):
        path = location.replace(self.properties["url"], self.properties["folder"])
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        return PyArrowFile(location, path, LocalFileSystem())

    new_output = new_input


class Iceberg:
    def __init__(self, folder, partitioned=False, url=None):
        """With a `url`, the table names its files as they will be called once they are copied there."""
        staging = {"py-io-impl": f"{Staging.__module__}.Staging", "url": url, "folder": str(folder)} if url else {}
        catalog = SqlCatalog("tests", uri="sqlite://", warehouse=url or f"file://{folder}", **staging)
        catalog.create_namespace("shop")
        self.path, self.table = str(folder / "shop/logs"), catalog.create_table("shop.logs", rows(DAY, [0]).schema)
        if partitioned:
            self.table.update_spec().add_identity("dt").commit()
        self.append, self.delete, self.overwrite = self.table.append, self.table.delete, self.table.overwrite

    def compact(self):
        self.table.overwrite(self.read().sort_by([("n", "descending")]))

    def read(self):
        return self.table.scan().to_arrow()

    def version(self):
        return str(self.table.current_snapshot().snapshot_id)

    def add_deletes(self, content, deletes, monkeypatch):
        """Commit a file of deletes, as Spark and Flink do. PyIceberg reads those, but has no call to write one."""
        pq.write_table(deletes, path := f"{self.path}/data/deletes.parquet")
        facts = {"file_path": f"file://{path}", "record_count": len(deletes), "file_size_in_bytes": 1}
        file = manifest.DataFile.from_args(content=content, file_format="PARQUET", partition=Record(), **facts)
        file.spec_id = 0
        with monkeypatch.context() as patch, self.table.transaction() as change:
            patch.setattr(manifest.ManifestWriterV2, "content", lambda _: manifest.ManifestContent.DELETES)
            with change.update_snapshot().fast_append() as appending:
                appending.append_data_file(file)
