"""A table in which rows are found by the 64-bit hashes of their keys.

Its rows stay in the order of their files, in chunks, and only the index is shuffled. A large table lies in Arrow files
that tasks map into memory, so it need only fit on an executor's disk.
"""

import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from filelock import FileLock

from freshrank.errors import InputError
from freshrank.features.keys import Keys, compacted
from freshrank.features.remembered import NOBODY, keys_by
from freshrank.logs.column_types import conformed
from freshrank.logs.faults import Problem, faults_of, whole
from freshrank.logs.files import LINE
from freshrank.logs.ids import ENCODED
from freshrank.logs.rejections import Reason, Rejection
from freshrank.records.conversion import logged_column
from freshrank.spec.logs import Join, Logs
from freshrank.storage.location import Location
from freshrank.storage.transfers import filling
from freshrank_jobs.extract.engine import DRIVER, Engine, Message
from freshrank_jobs.extract.reading import Reader, runs

# This column is true for a key that the table has, and otherwise null.
FOUND = "__found"
# Small files are gathered into chunks of this size. One task sorts the keys of a range's worth of files.
CHUNK_BYTES, RANGE_BYTES = 16 << 20, 64 << 20
# A row's address is its chunk's number and its own within the chunk, in 32 bits each.
_ROW_BITS, _NO_ADDRESS = 32, -1
Stored = pa.Table | Location


@dataclass(frozen=True)
class KeyedTable:
    schema: pa.Schema
    index: Sequence[Stored]  # for each range of keys, the sorted keys and their rows' addresses
    chunks: Mapping[int, Stored]
    row_bytes: float

    def find(self, keys: Keys, names: Sequence[str]) -> pa.Table:
        """Return these columns for each key, with nulls where the table lacks it."""
        addresses = by_group(keys % len(self.index), lambda number, at: self._addresses(number, keys[at]))[0].to_numpy()
        chunks, is_missing = addresses >> _ROW_BITS, addresses == _NO_ADDRESS

        def taken(chunk: int, at: Keys) -> pa.Table:
            rows = _opened(self.chunks[chunk]) if chunk in self.chunks else self.schema.empty_table()
            numbers = pa.array(addresses[at].astype(np.uint32), mask=is_missing[at])
            return pa.table({name: _compacted(whole(rows[name]).take(numbers)) for name in names})

        return by_group(np.where(is_missing, chunks.max(), chunks), taken)

    def _addresses(self, number: int, keys: Keys) -> pa.Table:
        known, addresses = (column.to_numpy() for column in _opened(self.index[number]).columns)
        order, at = np.argsort(keys), np.empty_like(keys)
        at[order] = np.searchsorted(known[:-1], keys[order])  # A search for sorted keys stays in the cache.
        return pa.table({"address": np.where(known[at] == keys, addresses[at], _NO_ADDRESS)})


@dataclass(frozen=True)
class Indexer:
    """Makes a `KeyedTable` of one copy of a joined table, and refuses repeated keys and unreadable rows."""

    logs: Logs
    join: Join
    reader: Reader
    columns: pa.Schema
    only: pa.Array | None = None  # the keys to keep, if not all

    def run(self, engine: Engine) -> KeyedTable:
        """Without a scratch folder, the table is kept in memory."""
        shares, ranges = self.reader.shares(), self.reader.size // RANGE_BYTES + 1
        folder = engine.scratch and engine.scratch / f"join-{uuid.uuid4().hex}"
        split, sort = partial(self._split, folder, len(shares), ranges), partial(self._sorted, folder)
        results = engine.shuffle(split, list(enumerate(shares)), self.reader.size, (ranges, sort))
        chunks = {number: stored for number, stored, row_bytes in results if row_bytes is not None}
        index = {number: stored for number, stored, row_bytes in results if row_bytes is None}
        widest = max(row_bytes or 0 for _, _, row_bytes in results)
        return KeyedTable(self._schema, [index[number] for number in range(ranges)], chunks, widest)

    @property
    def _schema(self) -> pa.Schema:
        return self.columns.append(pa.field(FOUND, pa.bool_()))

    def _split(self, folder: Location | None, tasks: int, ranges: int, task: tuple[int, range]) -> Iterator[Message]:
        """Store a task's rows, and send each key with its address to its range."""
        for count, rows in enumerate(_gathered(map(self._keyed, self._read(task[1])))):
            chunk, keys = count * tasks + task[0], rows["__key"].to_numpy()
            values = rows.drop_columns("__key")
            yield DRIVER, (chunk, _stored(values, folder, f"chunk-{chunk}"), values.nbytes / len(rows))
            order = np.argsort(owners := (keys % ranges).astype(np.uint16), kind="stable")
            for at in (order[start:stop] for start, stop in runs(owners[order])):
                yield int(owners[at[0]]), np.stack([keys[at], chunk << _ROW_BITS | at])

    def _sorted(self, folder: Location | None, number: int, pieces: list[Keys]) -> Iterator[Message]:
        keys, addresses = np.concatenate([*pieces, [[NOBODY], [_NO_ADDRESS]]], axis=1)
        keys, addresses = keys[order := np.argsort(keys)], addresses[order]
        if len(repeated := keys[1:][keys[1:] == keys[:-1]]):
            raise self._repeated(repeated[0], np.count_nonzero(keys == repeated[0]))
        yield DRIVER, (number, _stored(pa.table({"key": keys, "address": addresses}), folder, f"index-{number}"), None)

    def _read(self, parts: Iterable[int]) -> Iterator[tuple[pa.Table, Keys]]:
        names = list(self.join.keys.values())
        for part, rows in self.reader.read(parts, [*names, *self.columns.names]):
            keys, problems = key_hashes(rows, self.join, names, self.logs)
            if (faults := faults_of(rows, problems)).null_count < len(rows):
                at, file = faults.is_valid().index(True).as_py(), self.reader.parts[part].file.location
                if (rejection := Rejection.from_code(faults[at].as_py())).reason is Reason.MALFORMED:
                    line = rows[LINE][at].as_py()
                    raise InputError(f"{file} has a malformed line: {line!r:.200}. Repair it, or check `delimiter`.")
                raise InputError(f"{file} has a row in which {rejection}. {rejection.remedy}.")
            yield rows, keys

    def _keyed(self, read: tuple[pa.Table, Keys]) -> pa.Table:
        rows, keys = read
        values = [_typed(whole(rows[field.name]), field.type, self.logs.timezone) for field in self.columns]
        table = pa.table([*values, pa.repeat(True, len(rows)), keys], [*self._schema.names, "__key"])
        is_kept = (keys != NOBODY) & (self.only is None or np.asarray(pc.is_in(keys, self.only)))
        return table if is_kept.all() else table.filter(is_kept)

    def _repeated(self, key: int, count: int) -> InputError:
        rows = next(rows.filter(keys == key) for rows, keys in self._read(range(len(self.reader.parts))) if key in keys)
        ids = {name: logged_column(rows, name, self.logs, "").as_ids()[0][0] for name in self.join.keys.values()}
        return InputError(
            f"{self.reader.days[0]} has {count} rows whose {' and '.join(f'{n} is {str(v)!r}' for n, v in ids.items())}"
            ", and a join would repeat logged rows. Keep one row for each key."
        )


def key_hashes(rows: pa.Table, join: Join, names: Sequence[str], logs: Logs) -> tuple[Keys, list[Problem]]:
    """Hash the key that is in the columns `names` as an export does, and say which rows' ids have lost digits."""
    ids, problems = zip(*(logged_column(rows, name, logs, join.path).as_ids() for name in names), strict=True)
    return keys_by(list(join.keys), dict(zip(join.keys, ids, strict=True))), list(chain(*problems))


def by_group(groups: Keys, work: Callable[[int, Keys], pa.Table]) -> pa.Table:
    """Call `work` with each group and the numbers of its rows, and put the results back in the order of the rows."""
    if (groups == groups[0]).all():
        return work(int(groups[0]), np.arange(len(groups)))
    order, inverse = np.argsort(groups.astype(np.min_scalar_type(groups.max())), kind="stable"), np.empty_like(groups)
    inverse[order] = np.arange(len(groups))
    tables = [work(int(groups[order[start]]), order[start:stop]) for start, stop in runs(groups[order])]
    return pa.concat_tables(tables).combine_chunks().take(inverse)


def _typed(values: pa.Array, kind: pa.DataType, zone: str) -> pa.Array:
    if kind == ENCODED and values.type != ENCODED:
        return conformed(values, pa.string()).dictionary_encode()
    return conformed(values, kind, zone)


def _compacted(values: pa.Array) -> pa.Array:
    """Later steps look at each entry of a dictionary, so one that is larger than its rows loses the unused ones."""
    return compacted(values) if values.type == ENCODED and len(values.dictionary) > len(values) else values


def _gathered(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    held, size = list[pa.Table](), 0
    for table in filter(len, tables):
        held.append(pa.table([_compacted(whole(column)) for column in table.columns], table.column_names))
        if (size := size + held[-1].nbytes) >= CHUNK_BYTES:
            yield pa.concat_tables(held).combine_chunks()
            held, size = [], 0
    if held:
        yield pa.concat_tables(held).combine_chunks()


def _stored(table: pa.Table, folder: Location | None, name: str) -> Stored:
    if folder is None:
        return table
    name = f"{name}-{uuid.uuid4().hex}.arrow"  # A task may be tried again while its first attempt still runs.
    with filling(folder) as local:
        local.mkdir(parents=True, exist_ok=True)
        with pa.ipc.new_file(local / name, table.schema) as file:
            file.write(table)
    return folder / name


def _opened(stored: Stored) -> pa.Table:
    if isinstance(stored, pa.Table):
        return stored
    if not isinstance(stored, Path):
        # The tasks of an executor share one download, in a folder that Spark removes when the job ends.
        local = Path(os.environ["SPARK_LOCAL_DIRS"].split(",")[0], stored.name)
        with FileLock(local.with_suffix(".lock")):
            if not local.exists():
                stored.download(local.with_suffix(".part"))
                local.with_suffix(".part").rename(local)
        stored = local
    return pa.ipc.open_file(pa.memory_map(str(stored))).read_all()
