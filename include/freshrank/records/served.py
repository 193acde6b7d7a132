"""What the logs say was served: each row's version and score. A shard keeps them in a Parquet file of their own."""

from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from freshrank.logs.numbers import as_numbers
from freshrank.logs.times import Micros
from freshrank.records.manifest import Records, Slice
from freshrank.spec.logs import Logs

VERSION, SCORE, WINDOW = "_served_version", "_served_score", "_served_window"
UNKNOWN = 0
WINDOW_MICROS = 10 * 60 * 10**6


class ServedRows(NamedTuple):
    ids: NDArray[np.int64]
    users: NDArray[np.int64]  # keys, or ANONYMOUS
    windows: NDArray[np.int64]  # rows that share one were shown at about the same time
    versions: NDArray[np.int64]  # as the servers number them, or UNKNOWN
    scores: NDArray[np.float32]  # NaN where there is none
    labels: NDArray[np.uint8]  # the main one
    weights: NDArray[np.float32]

    @classmethod
    def read(cls, records: Records, shard: Slice) -> Self:
        """Read a slice of one shard, which must have the file."""
        assert shard.shards[0].served
        rows = pq.ParquetFile(pa.BufferReader(shard.read(records, shard.shards[0].served))).read()
        return cls(*(rows[name].to_numpy() for name in cls._fields))

    def as_table(self) -> pa.Table:
        return pa.table(self._asdict())


def served_columns(versions: pa.Array, scores: pa.Array, times: Micros, logs: Logs) -> dict[str, pa.Array]:
    """A value that cannot be read becomes unknown, and costs training no row."""
    numbers, chances = (as_numbers(own, logs.decimal, {"": ""})[0].to_numpy(False) for own in (versions, scores))
    whole = (numbers > 0) & (numbers < 2**53) & (numbers == np.floor(numbers))
    return {
        VERSION: pa.array(np.where(whole, numbers, UNKNOWN).astype(np.int64)),
        SCORE: pa.array(np.where(np.isfinite(chances), chances, np.nan).astype(np.float32)),
        WINDOW: pa.array(times // WINDOW_MICROS),
    }
