"""Recognises logs with a row for each request, which lists the items that were shown and those that were clicked."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from freshrank.logs.expanding import expanded
from freshrank.logs.faults import Mask, faults_of, mask
from freshrank.logs.ids import as_joined_ids
from freshrank.logs.numbers import as_signs
from freshrank.logs.parts import POSITION
from freshrank.spec.logs import Expand
from freshrank_jobs.extract.reader import BOOKKEEPING
from freshrank_jobs.onboarding.roles import LIST_SEPARATORS

TRIED_REQUESTS, KEPT_REQUESTS = 1000, 20_000


def expansion(rows: pa.Table, label: str) -> Expand | None:
    """If the label's column holds items, find the shortest lists that have them all."""
    if label not in rows.column_names or not _may_be_items(clicks := rows[label].combine_chunks()):
        return None
    if not pa.types.is_list(clicks.type) and (~np.isnan(as_signs(clicks))).mean() > 0.5:
        return None
    clicked = rows.filter(mask(pc.not_equal(as_joined_ids(clicks, label, "|")[0], ""))).slice(0, TRIED_REQUESTS)
    names = [n for n in rows.column_names if n not in (label, *BOOKKEEPING) and _may_be_items(rows[n])]
    fitting = list[tuple[int, int, Expand]]()
    for expand in (Expand(shown=name, clicked=label, separator=mark) for name in names for mark in LIST_SEPARATORS):
        items = expanded(clicked.select([expand.shown, label, POSITION]), expand, [])
        if len(items) - faults_of(items).null_count < 0.1 * len(clicked) and len(items) > 1.5 * len(clicked):
            fitting.append((len(items), len(fitting), expand))
    return min(fitting)[2] if fitting else None


def one_item_each(rows: pa.Table, expand: Expand) -> tuple[pa.Table, Mask, float]:
    """Return a row for a random item of each request, so that what is unique stays so.

    Also return which requests have a click, and the mean number of items in one.
    """
    rows = rows.slice(0, KEPT_REQUESTS)
    items = expanded(rows, expand, [name for name in rows.column_names if name not in (expand.shown, expand.clicked)])
    starts = np.flatnonzero(pc.fill_null(items["position"], 1).to_numpy() == 1)
    chosen = starts + np.random.default_rng(0).integers(np.diff(starts, append=len(items)))
    return items.take(chosen), np.logical_or.reduceat(mask(items["clicked"]), starts), len(items) / len(rows)


def _may_be_items(values: pa.Array) -> bool:
    kind = values.type.value_type if pa.types.is_list(values.type) else values.type
    return bool(kind == pa.string() or pa.types.is_integer(kind) or pa.types.is_floating(kind))
