"""Turns each request, with its lists of items shown and clicked, into a row for each item."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from freshrank.logs.faults import faults_of, mask, with_columns
from freshrank.logs.files import FAULT
from freshrank.logs.ids import as_joined_ids, split_ids
from freshrank.logs.parts import POSITION
from freshrank.logs.rejections import Reason, Rejection
from freshrank.spec.limits import LIST_ITEMS
from freshrank.spec.logs import Expand

MADE = pa.schema({"item": pa.string(), "position": pa.int32(), "clicked": pa.bool_()})


def expanded(rows: pa.Table, expand: Expand, kept: list[str]) -> pa.Table:
    """Return the columns in `kept` and those of MADE. A request that is unusable stays one row, with its reason."""
    shown, problems = as_joined_ids(rows[expand.shown].combine_chunks(), expand.shown, expand.separator)
    clicked, more = as_joined_ids(rows[expand.clicked].combine_chunks(), expand.clicked, expand.separator)
    (items, owners), (clicks, clickers) = split_ids(shown, expand.separator), split_ids(clicked, expand.separator)
    codes = pc.dictionary_encode(pa.concat_arrays([items, clicks])).indices.to_numpy()
    pairs, clicked_pairs = np.split(np.append(owners, clickers) << 32 | codes, [len(items)])
    was_clicked = mask(pc.is_in(pairs, pa.array(clicked_pairs)))
    strays = ~np.isin(clicked_pairs, pairs[was_clicked])
    counts = np.bincount(owners, minlength=len(rows))
    problems += [
        *more,
        (counts == 0, Rejection(Reason.EMPTY_LIST, expand.shown)),
        (counts > LIST_ITEMS, Rejection(Reason.LIST_TOO_LONG, expand.shown, LIST_ITEMS)),
        (np.bincount(clickers[strays], minlength=len(rows)) > 0, Rejection(Reason.STRAY_CLICK, expand.clicked)),
    ]
    faults = faults_of(rows, problems)
    sound = mask(faults.is_null())
    request = np.repeat(np.arange(len(rows)), repeats := np.where(sound, counts, 1))
    at = np.arange(len(request)) - (np.cumsum(repeats) - repeats)[request]
    unusable = ~sound[request]
    item = pa.array((np.cumsum(counts) - counts)[request] + at, mask=unusable)
    made = [items.take(item), pa.array(at.astype(np.int32) + 1, mask=unusable), pa.array(was_clicked).take(item)]
    marks = {FAULT: faults.take(request), POSITION: pa.array(rows[POSITION].to_numpy()[request] * LIST_ITEMS + at)}
    repeated = rows.select([name for name in kept if name in rows.column_names]).take(request)
    return with_columns(repeated, dict(zip(MADE.names, made, strict=True)) | marks)
