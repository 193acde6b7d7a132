"""Makes sample requests for an export, and works out in Arrow the rows that its lookups must make of them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from freshrank.features.counters import Counter
from freshrank.features.keys import Keys, encode_values
from freshrank.features.remembered import NOBODY, keys_by
from freshrank.features.sequences import ItemSequence
from freshrank.history.bundle import Bundle, value_column
from freshrank.history.counting import Counting
from freshrank.history.events import IDS, KEY
from freshrank.history.recalling import ITEM
from freshrank.logs.faults import whole
from freshrank.logs.ids import relisted
from freshrank.records.schema import history_column
from freshrank.records.signatures import DEFAULT, RANK

RANK_REQUESTS, CANDIDATES = 5, 50
Columns = dict[str, pa.Array]


@dataclass(frozen=True)
class SampleRequest:
    signature: str
    inputs: dict[str, list[Any]]
    rows: pa.Table  # with all that a record is made of, but labels


def sample_requests(bundle: Bundle, sample: pa.Table) -> list[SampleRequest]:
    """Return the raw rows as one request, and then as a few to `rank`, each of which has one row's user for all."""
    logged = {column: whole(sample[name]) for column, name in bundle.schema.inputs.items()}
    drafts = [(DEFAULT, logged, set[str]()), *_rank_drafts(bundle, logged, len(sample))]
    remembered = {
        feature.name: _remembered(bundle, feature, np.concatenate([keys_by(feature.by, own) for _, own, _ in drafts]))
        for feature in bundle.schema.remembered
    }
    requests, start = [], 0
    for signature, columns, once in drafts:
        count = len(next(iter(columns.values())))
        columns |= {name: values.slice(start, count) for name, values in remembered.items()}
        inputs = {
            name: _as_sent(bundle, column, columns[column].slice(0, 1 if column in once else count))
            for column, name in bundle.signatures.inputs(signature).items()
        }
        requests.append(SampleRequest(signature, inputs, _for_records(bundle, columns)))
        start += count
    return requests


def from_the_snapshot(bundle: Bundle, rows: pa.Table) -> dict[str, list[Any]]:
    """Look up the counters and sequences that a caller has to send with these raw rows."""
    schema, names = bundle.schema, bundle.signatures.names
    found = {}
    for feature in (each for each in schema.remembered if each.name in bundle.sent):
        keys = keys_by(feature.by, {column: whole(rows[schema.inputs[column]]) for column in feature.by})
        found[names[feature.name]] = _as_sent(bundle, feature.name, _remembered(bundle, feature, keys))
    return found


def _rank_drafts(bundle: Bundle, logged: Columns, count: int) -> Iterator[tuple[str, Columns, set[str]]]:
    """Yield each request's columns, joined ones included, and the names of those that it has once."""
    sent, tables = bundle.signatures.columns[RANK], [(table, bundle.rows_of(table)) for table in bundle.joined.tables]
    users = [column for each in bundle.schema.sequences for column in each.by or [each.name] if column in sent]
    # A server that batches refuses inputs of unequal lengths. Only an export with a snapshot rules those out.
    once = set(users or sent[:1]) if bundle.snapshot and set(users or sent[:1]) < set(sent) else set()
    given = dict(logged)
    for table, rows in tables:  # A key that is no feature is not in the sample.
        some = rows[IDS].take(np.arange(count) * len(rows) // count).combine_chunks()
        given |= {key: some.field(key) for key in table.keys if key not in given}
    for start in range(0, min(count, RANK_REQUESTS * CANDIDATES), CANDIDATES):
        at = np.arange(start, min(start + CANDIDATES, count))
        columns = {name: values.take(np.full_like(at, start) if name in once else at) for name, values in given.items()}
        for table, rows in tables:
            known = whole(rows[KEY])
            found = pc.index_in(keys_by(table.keys, columns), known).fill_null(known.index(NOBODY).as_py())
            columns |= {name: whole(rows[value_column(name)]).take(found) for name in table.columns}
        yield RANK, columns, once


def _remembered(bundle: Bundle, feature: Counter | ItemSequence, keys: Keys) -> pa.Array:
    """Return a counter's numbers for each key, or a sequence's items as text and newest first."""
    assert bundle.snapshot
    rows = pa.concat_tables(
        own.filter(pc.is_in(own[KEY], pa.array(keys))) for own in bundle.snapshot_parts(feature.name)
    )
    if isinstance(feature, Counter):
        counting, cutoff = Counting(feature, grain=1), bundle.snapshot.contents.until
        return counting.timeline(rows, cutoff, counting.event_schema.empty_table()).at(keys, np.full_like(keys, cutoff))
    items: dict[int, list[str]] = {}
    for key, item in zip(rows[KEY].to_pylist(), rows[ITEM].to_pylist(), strict=True):
        items.setdefault(key, []).insert(0, item)
    return pa.array([items.get(key, []) for key in keys.tolist()], pa.list_(pa.string()))


def _as_sent(bundle: Bundle, column: str, values: pa.Array) -> list[Any]:
    feature = bundle.signatures.features[column]
    if isinstance(feature, ItemSequence) and feature.by:
        return [feature.separator.join(own if feature.keep == "first" else own[::-1]) for own in values.to_pylist()]
    return feature.as_sent(values.to_pylist())


def _for_records(bundle: Bundle, columns: Columns) -> pa.Table:
    rows = {name: columns[column] for column, name in bundle.schema.inputs.items()}
    for feature in bundle.schema.remembered:
        values = columns[feature.name]
        if isinstance(feature, ItemSequence):
            keys, at = encode_values(feature.of, values.flatten())
            values = relisted(values, pa.array(keys[at]))
        rows[history_column(feature.name)] = values
    return pa.table(rows)
