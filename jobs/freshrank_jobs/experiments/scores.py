"""Writes the score that a replay gave each row."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from freshrank.evaluation.scored import Scored
from freshrank.labels import UNKNOWN_LABEL
from freshrank.periods import Period
from freshrank.records.schema import ANONYMOUS
from freshrank.storage.files import staged_file

COLUMNS = pa.schema({"day": pa.string(), "group": pa.int64(), "label": pa.int8(), "score": pa.float32()})
KeepScores = Callable[[Period, Scored], None]


@contextmanager
def scores_file(path: Path | None) -> Iterator[KeepScores]:
    """Yield a function that adds a day's rows, with the main label. The file appears once the block has ended well."""
    if path is None:
        yield lambda *_: None
        return

    def add(day: Period, scored: Scored) -> None:
        groups = pa.array(scored.groups, mask=scored.groups == ANONYMOUS)
        labels = pa.array(scored.labels[:, 0].astype(np.int8), mask=scored.labels[:, 0] == UNKNOWN_LABEL)
        writer.write_table(pa.table([pa.repeat(day, len(labels)), groups, labels, scored.scores[:, 0]], schema=COLUMNS))

    with staged_file(path) as attempt, pq.ParquetWriter(attempt, COLUMNS) as writer:
        yield add
