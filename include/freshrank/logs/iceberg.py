"""Finds the files and the deleted rows of an Iceberg table, with PyIceberg."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import Any, NoReturn
from urllib.parse import unquote_plus
from uuid import UUID

import pyarrow as pa
import pyarrow.compute as pc
from pyiceberg.io import FileIO, InputFile
from pyiceberg.manifest import DataFileContent
from pyiceberg.serializers import FromInputFile
from pyiceberg.table import StaticTable
from pyiceberg.table.name_mapping import MappedField
from pyiceberg.types import IcebergType, ListType, MapType, StructType

from freshrank.errors import InputError
from freshrank.logs.listing import DataFile, Listing, Names, TableVersion, located, unsupported
from freshrank.logs.parts import opened_parquet
from freshrank.storage.location import Location


def read_table(root: Location, candidates: Iterable[Location]) -> Listing:
    """Read the table as the newest of these metadata files describes it."""
    table = StaticTable.from_metadata(str(_newest(root, candidates)), {"py-io-impl": f"{__name__}.Files"})
    schema, specs, current = table.schema(), table.specs(), table.current_snapshot()
    if any(field.initial_default is not None for field in schema.fields):
        raise unsupported(root, "Iceberg's default values")
    committed, added = {commit.snapshot_id: commit.timestamp_ms * 10**6 for commit in table.snapshots()}, {}
    for manifest in current.manifests(table.io) if current else ():
        for entry in manifest.fetch_manifest_entry(table.io):
            if entry.data_file.content == DataFileContent.DATA:
                added[entry.data_file.file_path] = committed.get(entry.snapshot_id or 0, 0)
                continue
            if entry.data_file.content == DataFileContent.EQUALITY_DELETES:
                raise unsupported(root, "Iceberg's equality deletes")
            if (kind := entry.data_file.file_format.name) != "PARQUET":
                feature = "Iceberg's deletion vectors" if kind == "PUFFIN" else f"deletes in {kind} files"
                raise unsupported(root, feature)

    @cache
    def deletes(path: str) -> pa.Table:
        return opened_parquet(located(path)).read(["file_path", "pos"])

    called = {field.field_id: field.name for spec in (*specs.values(), table.spec()) for field in spec.fields}
    files = {}
    for task in table.scan().plan_files():
        data, spec = task.file, specs[task.file.spec_id]
        if data.file_format.name == "AVRO" or data.key_metadata:
            raise unsupported(root, "encrypted files" if data.key_metadata else "Avro data files")
        steps = (step.partition("=") for step in spec.partition_to_path(data.partition, schema).split("/") if step)
        values = [(field, unquote_plus(value)) for field, (_, _, value) in zip(spec.fields, steps, strict=True)]
        partition = {called[f.field_id]: value for f, value in values if str(f.transform) != "void"}
        # Files that were added from a Hive table lack their partition columns.
        identities = ((field, value) for field, value in values if str(field.transform) == "identity")
        constants = {schema.find_column_name(f.source_id) or f.name: pa.scalar(value) for f, value in identities}
        gone = [deletes(file.file_path).filter(pc.field("file_path") == data.file_path) for file in task.delete_files]
        deleted = pa.concat_tables(gone)["pos"].combine_chunks().sort() if gone else None
        size, kind = data.file_size_in_bytes, data.file_format.name.lower()
        files[located(data.file_path)] = DataFile(size, added[data.file_path], kind, constants, partition, deleted)
    names = _names(schema.as_struct(), dict(_former_names(table.name_mapping() or ())))
    version = str(current.snapshot_id if current else "empty")
    return Listing(str(root), files, table=TableVersion("iceberg", version, names, list(called.values())))


def _newest(root: Location, candidates: Iterable[Location]) -> Location:
    """Find the last metadata file of the table that was written last. A dropped table leaves its files behind."""
    superseded, updated = set[str](), dict[UUID, int]()
    by_table = defaultdict[UUID, list[Location]](list)
    for file in sorted(candidates, key=_number, reverse=True):
        if file.name not in superseded:
            metadata = FromInputFile.table_metadata(_File(str(file)))
            superseded |= {entry.metadata_file.rpartition("/")[2] for entry in metadata.metadata_log}
            updated.setdefault(metadata.table_uuid, metadata.last_updated_ms)
            by_table[metadata.table_uuid].append(file)
    newest, *others = by_table[max(updated, key=updated.__getitem__)]
    if others and _number(others[0]) == _number(newest):
        raise InputError(
            f"Only its catalog knows whether {newest.name} or {others[0].name} is the current state of {root}. "
            "Give that file as the path, or remove the table's orphan files."
        )
    return newest


def _number(file: Location) -> int:
    return int(match[1]) if (match := re.match(r"v?(\d+)", file.name)) else -1


def _former_names(mapping: Iterable[MappedField]) -> Iterator[tuple[int | None, list[str]]]:
    """Yield the names that each field has in files which were added without ids."""
    for field in mapping:
        yield field.field_id, field.names
        yield from _former_names(field.fields)


def _names(kind: IcebergType, former: Mapping[int | None, list[str]]) -> Names:
    if isinstance(kind, ListType | MapType):
        return _names(kind.element_type if isinstance(kind, ListType) else kind.value_type, former)
    fields = kind.fields if isinstance(kind, StructType) else ()
    names = Names()
    for field in fields:
        keys: list[int | str] = [field.field_id, *former.get(field.field_id, [] if former else [field.name])]
        names |= dict.fromkeys(keys, (field.name, _names(field.field_type, former)))
    return names


class Files(FileIO):
    """Lets PyIceberg read through the same clients and credentials as everything else."""

    def new_input(self, location: str) -> InputFile:
        return _File(location)

    def new_output(self, location: str) -> NoReturn:
        raise NotImplementedError

    def delete(self, location: Any) -> NoReturn:
        raise NotImplementedError


class _File(InputFile):
    def __len__(self) -> int:
        return len(located(self.location).read_bytes())

    def exists(self) -> bool:
        return located(self.location).exists()

    def open(self, seekable: bool = True) -> Any:
        return located(self.location).open("rb")
