"""Recovers the labels of lines that could not be parsed, so that the data checks see whether their loss is biased."""

import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from freshrank.logs.csv_files import CsvFile
from freshrank.logs.faults import mask, whole
from freshrank.logs.files import LINE, LogFile
from freshrank.logs.ids import as_text
from freshrank.logs.rejections import Reason, Rejection
from freshrank.records.schema import UNKNOWN_LABEL, label_column
from freshrank.spec.names import mentioned
from freshrank_jobs.extract.batches import Batch

# A way to read the lines is right if so many of the values that it finds also occur in sound rows.
FITTING_SHARE = 0.9


def labels_with_malformed(batch: Batch, label: str) -> NDArray[np.int8]:
    """Return the label of every row. A malformed line has that of the sound rows with the same logged value."""
    labels = np.asarray(batch.converted.values[label_column(label)]).copy()
    sources = set(mentioned(batch.spec.logs.definition(batch.spec.labels[label])))
    rows = np.flatnonzero(mask(pc.equal(batch.converted.faults, Rejection(Reason.MALFORMED).code)))
    if not (len(rows) and batch.parts):
        return labels
    labels[rows] = UNKNOWN_LABEL  # An expression may have made something of the line's nulls.
    if len(columns := sources & batch.parts[0].sources.keys()) != 1 or not len(batch.time):
        return labels
    sound = whole(batch.logged[column := columns.pop()]).filter(batch.is_kept)
    if pa.types.is_nested(sound.type):
        return labels
    fitting = []
    for values in _readings(batch.parts[0].file, column, batch.logged[LINE].take(rows).to_pylist()):
        at = pc.index_in(texts := pa.array(values, pa.string()), as_text(sound), skip_nulls=True)
        if len(at) - at.null_count > FITTING_SHARE * (len(at) - texts.null_count):
            fitting.append(np.append(labels[batch.is_kept], UNKNOWN_LABEL)[at.fill_null(-1).to_numpy()])
    if len(fitting) == 1:
        labels[rows] = fitting[0]
    return labels


def _readings(file: LogFile, column: str, lines: list[str]) -> Iterator[list[str | None]]:
    """A stray separator shifts the fields after it, so those are counted from the line's end."""
    if not isinstance(file, CsvFile):
        value = re.compile(rf'"{re.escape(column.rpartition(".")[2])}"\s*:\s*"?([\w.-]+)["\s,}}]')
        yield [match[1] if (match := value.search(line)) else None for line in lines]
    elif column in (names := file.schema.names):
        at, rows = names.index(column), [line.replace('"', "").split(file.dialect.delimiter) for line in lines]
        if at < len(names) - 1:
            yield [row[at] if at < len(row) - 1 else None for row in rows]
        if at:
            yield [row[at - len(names)] if len(row) > len(names) else None for row in rows]
