"""Finds the files and the deleted rows of a Delta table, with delta-rs."""

import json
import os
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.compute as pc
from deltalake import DeltaTable

from freshrank.logs.listing import DataFile, Listing, Names, TableVersion, located, unsupported
from freshrank.logs.values import as_text, plain
from freshrank.storage.location import Location, Remote
from freshrank.storage.stores import region_of, s3_endpoint

_FEATURES = {"columnMapping", "deletionVectors", "timestampNtz", "v2Checkpoint", "vacuumProtocolCheck", "typeWidening"}
_PHYSICAL_NAME, _ID = "delta.columnMapping.physicalName", "delta.columnMapping.id"


def read_table(root: Location) -> Listing:
    table = DeltaTable(str(root), storage_options=_options(root) if isinstance(root, Remote) else None)
    features = set(table.protocol().reader_features or ())
    # Tables are given the variant type before they have a use for it. Such a column is a structure, and no feature.
    if unknown := features - _FEATURES - {"variantType", "variantType-preview"}:
        raise unsupported(root, f"the Delta feature {min(unknown)}")
    deleted = {}
    for batch in pa.RecordBatchReader.from_stream(table.deletion_vectors()) if "deletionVectors" in features else ():
        for path, kept in zip(batch["filepath"].to_pylist(), batch["selection_vector"], strict=True):
            deleted[_canonical(_file(root, path))] = pc.indices_nonzero(pc.invert(kept.values)).cast(pa.int64())
    metadata, actions = table.metadata(), pa.table(table.get_add_actions(flatten=False))
    names = _names(json.loads(table.schema().to_json()), metadata.configuration.get("delta.columnMapping.mode") == "id")
    files = {}
    for at, action in enumerate(actions.select(["path", "size_bytes", "modification_time"]).to_pylist()):
        values = actions["partition"][at] if metadata.partition_columns else {}
        constants = {names.get(key, (key,))[0]: values[key].cast(plain(values[key].type)) for key in values}
        texts = {name: str(as_text(pa.repeat(value, 1))[0]) for name, value in constants.items()}
        partition = {name: text.removesuffix(" 00:00:00") for name, text in texts.items()}
        file = _file(root, action["path"])
        gone = deleted.pop(_canonical(file), None) if deleted else None
        size, written_ns = action["size_bytes"], action["modification_time"] * 10**6
        files[file] = DataFile(size, written_ns, "parquet", constants, partition, gone)
    if deleted:
        raise unsupported(root, f"a deletion vector for an unlisted file, {next(iter(deleted))}")
    version = TableVersion("delta", str(table.version()), names, metadata.partition_columns)
    return Listing(str(root), files, table=version)


def _options(root: Remote) -> dict[str, str]:
    """Tell delta-rs, which has clients of its own, what ours take from the environment or find out."""
    if root.scheme == "s3":
        endpoint = s3_endpoint()
        options = {"aws_endpoint_url": endpoint, "aws_allow_http": "true"} if endpoint else {}
        return options | {"aws_region": region_of(root.authority, endpoint)}
    if root.scheme == "gs" and (endpoint := os.environ.get("STORAGE_EMULATOR_HOST")):
        return {"google_base_url": endpoint, "google_skip_signature": "true", "allow_http": "true"}
    if root.scheme == "abfss" and (endpoint := os.environ.get("AZURE_STORAGE_ENDPOINT")):
        account = root.authority.partition("@")[2].partition(".")[0]
        return {"azure_storage_endpoint": f"{endpoint}/{account}", "allow_http": "true"}
    return {}


def _file(root: Location, path: str) -> Location:
    file = located(unquote(path))
    return file if isinstance(file, Remote) else root / str(file)


def _canonical(file: Location) -> Location:
    """Follow symbolic links, as delta-rs does when it names the file of a deletion vector."""
    return file.resolve() if isinstance(file, Path) else file


def _names(kind: Any, by_id: bool) -> Names:
    if isinstance(kind, str):
        return {}
    if kind["type"] != "struct":
        return _names(kind.get("elementType") or kind["valueType"], by_id)
    names = Names()
    for field in kind["fields"]:
        named = field["name"], _names(field["type"], by_id)
        names[field["metadata"].get(_PHYSICAL_NAME, field["name"])] = named
        names |= {field["metadata"][_ID]: named} if by_id else {}
    return names
