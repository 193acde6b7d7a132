"""The embedding table, or a worker's share of it, on disk. Its files are mapped only while rows are copied."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.lib.format import open_memmap
from numpy.typing import NDArray

from freshrank_models.embedding.key_map import KeyMap

KEYS, VALUES, ACCUMULATORS = "keys.npy", "table.npy", "accumulators.npy"
CHUNK_ROWS = 1 << 16

RowNumbers = NDArray[np.int64]


class Rows(NamedTuple):
    """Some of the table's rows, with Adagrad's state for each entry."""

    values: NDArray[np.float32]
    accumulators: NDArray[np.float32]


@dataclass(frozen=True)
class DiskTable:
    folder: Path
    key_map: KeyMap

    @classmethod
    def open(cls, folder: Path, fields: int) -> Self:
        return cls(folder, KeyMap(fields, np.load(folder / KEYS)))

    @classmethod
    def create(cls, folder: Path, key_map: KeyMap, width: int, fill: Callable[[RowNumbers], Rows]) -> Self:
        """Write a new table. `fill` gives the content of the rows, and is called for one chunk after another."""
        starts = range(0, key_map.rows, CHUNK_ROWS)
        chunks = (fill(np.arange(start, min(start + CHUNK_ROWS, key_map.rows))) for start in starts)
        return cls.from_chunks(folder, key_map, width, chunks)

    @classmethod
    def from_chunks(cls, folder: Path, key_map: KeyMap, width: int, chunks: Iterable[Rows]) -> Self:
        folder.mkdir(parents=True, exist_ok=True)
        np.save(folder / KEYS, key_map.keys)
        header = {"descr": "<f4", "fortran_order": False, "shape": (key_map.rows, width)}
        # The files are written, not mapped, so that a full disk is an error here and not a bus error in training.
        with (folder / VALUES).open("wb") as values, (folder / ACCUMULATORS).open("wb") as accumulators:
            for file in (values, accumulators):
                np.lib.format.write_array_header_1_0(file, header)
            for chunk in chunks:
                values.write(chunk.values.tobytes())
                accumulators.write(chunk.accumulators.tobytes())
        return cls(folder, key_map)

    @cached_property
    def width(self) -> int:
        return int(self.values().shape[1])

    @property
    def row_bytes(self) -> int:
        """The memory that one row takes in training, with its accumulators."""
        return 2 * np.float32().itemsize * self.width

    def values(self) -> NDArray[np.float32]:
        """Map the values of all rows into memory, read-only."""
        return self._mapped(VALUES)

    def read(self, rows: RowNumbers) -> Rows:
        return Rows(*(np.asarray(self._mapped(name).take(rows, 0)) for name in (VALUES, ACCUMULATORS)))

    def write(self, rows: RowNumbers, content: Rows) -> None:
        for name, entries in zip((VALUES, ACCUMULATORS), content, strict=True):
            open_memmap(self.folder / name, "r+")[rows] = entries

    def _mapped(self, name: str) -> NDArray[np.float32]:
        return open_memmap(self.folder / name, "r")
