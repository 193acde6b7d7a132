"""A table in which rows are found by the 64-bit hashes of their keys.

Its rows stay in the order of their files, in chunks, and only the index is shuffled. A large table lies in Arrow files
that tasks map into memory, so it need only fit on an executor's disk.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from freshrank.features.keys import NOBODY, Keys
from freshrank.history.events import range_of
from freshrank.logs.arrays import gathered, runs
from freshrank.storage.location import Location
from freshrank_jobs.extract.engine import (
    DRIVER,
    Engine,
    Message,
    by_range,
    local_copy,
    read_spill,
    spill,
    unpacked,
    with_small_dictionaries,
)
from freshrank_jobs.extract.reader import Reader

KEY = "__key"
# Small files are gathered into chunks of this size. One task sorts the keys of a range's worth of files.
CHUNK_BYTES, RANGE_BYTES = 16 << 20, 64 << 20
# A row's address is its chunk's number and its own number within the chunk, in 32 bits each.
_ROW_BITS, _NO_ADDRESS = 32, -1


@dataclass(frozen=True)
class KeyedTable:
    schema: pa.Schema
    ranges: int
    pieces: Mapping[str, pa.Table | Location]  # the chunks, and for each range its sorted keys with their addresses
    row_bytes: float

    @classmethod
    def of(
        cls,
        engine: Engine,
        reader: Reader,
        schema: pa.Schema,
        read: Callable[[Reader], Iterable[pa.Table]],
        refusal: Callable[[Reader, int, int], Exception],
    ) -> "KeyedTable":
        """`read` yields a reader's rows with their KEY, and `refusal` explains a key that so many rows have."""
        shares, ranges, folder = reader.shares(), reader.size // RANGE_BYTES + 1, engine.scratch

        def store_chunks(task: int) -> Iterator[Message]:
            tables = map(with_small_dictionaries, filter(len, read(reader.only(shares[task]))))
            for count, held in enumerate(gathered(tables, lambda rows: rows.nbytes / CHUNK_BYTES)):
                chunk, rows = count * len(shares) + task, pa.concat_tables(held).combine_chunks()
                yield _stored(f"chunk-{chunk}", rows, folder)
                addresses = np.arange(len(rows)) + (chunk << _ROW_BITS)
                yield from by_range(pa.table({KEY: rows[KEY], "address": addresses}), KEY, ranges, None)

        def store_index(number: int, inbox: list[tuple[None, bytes]]) -> Iterator[Message]:
            nobody = pa.table({KEY: [NOBODY], "address": [_NO_ADDRESS]})
            index = pa.concat_tables([nobody, *(unpacked(content) for _, content in inbox)]).combine_chunks()
            keys = (index := index.take(np.argsort(index[KEY].to_numpy())))[KEY].to_numpy()
            if len(repeated := keys[1:][keys[1:] == keys[:-1]]):
                raise refusal(reader, repeated[0], (keys == repeated[0]).sum())
            yield _stored(f"index-{number}", index, folder)

        stored = engine.shuffle(store_chunks, range(len(shares)), reader.size, (ranges, store_index))
        pieces, row_bytes = {name: piece for name, piece, _ in stored}, max(width for _, _, width in stored)
        return cls(schema.append(pa.field(KEY, pa.int64())), ranges, pieces, row_bytes)

    def find(self, keys: Keys, names: Sequence[str]) -> pa.Table:
        """Return these columns for each key, with nulls where the table lacks it."""
        if (keys == NOBODY).all():  # This opens no file, so the driver can learn the columns' types from it.
            return self.schema.empty_table().select(names).take(pa.nulls(len(keys), pa.int32()))
        addresses = by_group(range_of(keys, self.ranges), lambda number, at: self._addresses(number, keys[at]))
        addresses = addresses[0].to_numpy()
        chunks, is_found = addresses >> _ROW_BITS, addresses != _NO_ADDRESS

        def taken(chunk: int, at: Keys) -> pa.Table:
            rows = _opened(self.pieces[f"chunk-{chunk}"]) if chunk >= 0 else self.schema.empty_table()
            numbers = pa.array(addresses[at].astype(np.uint32), mask=~is_found[at])
            return with_small_dictionaries(rows.select(names).take(numbers))

        return by_group(np.where(is_found, chunks, chunks.max()), taken)

    def _addresses(self, number: int, keys: Keys) -> pa.Table:
        known, addresses = (column.to_numpy() for column in _opened(self.pieces[f"index-{number}"]).columns)
        order, at = np.argsort(keys), np.empty_like(keys)
        at[order] = np.searchsorted(known[:-1], keys[order])  # A search for sorted keys stays in the cache.
        return pa.table({"address": np.where(known[at] == keys, addresses[at], _NO_ADDRESS)})


def by_group(groups: Keys, work: Callable[[int, Keys], pa.Table]) -> pa.Table:
    """Call `work` with each group and the numbers of its rows, and put the results back in the order of the rows."""
    if (groups == groups[0]).all():
        return work(int(groups[0]), np.arange(len(groups)))
    order, inverse = np.argsort(groups.astype(np.min_scalar_type(groups.max())), kind="stable"), np.empty_like(groups)
    inverse[order] = np.arange(len(groups))
    tables = [work(int(groups[order[start]]), order[start:stop]) for start, stop in runs(groups[order])]
    return pa.concat_tables(tables).combine_chunks().take(inverse)


def _stored(name: str, rows: pa.Table, folder: Location | None) -> Message:
    """Tell the driver where the rows are, and how wide. Without a folder, it gets the rows themselves."""
    return DRIVER, (name, spill(rows, folder, name) if folder else rows, rows.nbytes / max(len(rows), 1))


def _opened(piece: pa.Table | Location) -> pa.Table:
    return piece if isinstance(piece, pa.Table) else read_spill(local_copy(piece))
