"""What an export carries beside the model: a snapshot, and the parts of joined tables that features come from.

Sample requests come with the rows that the export's lookups must make of them, worked out here in Arrow.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from freshrank.errors import InputError
from freshrank.features.base import Feature, ListFeature
from freshrank.features.keys import NOBODY, Keys, encode_values, keys_by
from freshrank.features.kinds import Categorical, Counter, KeyColumn
from freshrank.features.lists import ItemSequence
from freshrank.history.aggregators import ITEM, CounterAggregator
from freshrank.history.events import IDS, KEY, Stored
from freshrank.logs.arrays import relisted, whole
from freshrank.records.interface import DEFAULT, RANK, JoinedTable, LoggedTypes, Signatures
from freshrank.records.schema import Schema, history_column
from freshrank.storage.documents import Document

TABLES = "tables.json"
# What a server takes for a key, for a short text, and for a number or an index.
KEY_BYTES, TEXT_BYTES, ITEM_BYTES = 8, 24, 4
RANK_REQUESTS, CANDIDATES = 5, 50
Columns = dict[str, pa.Array]


def value_column(name: str) -> str:
    """Name the column in which a joined table is stored with a feature's values."""
    return f"value_{name}"


def bytes_in_a_server(feature: Feature, values: pa.Array) -> int:
    """Estimate what a joined column takes. An export has ids and lists as rows of its embedding table."""
    if isinstance(feature, Categorical | KeyColumn):
        return (KEY_BYTES + ITEM_BYTES) * len(values)
    if isinstance(feature, ListFeature):
        return ITEM_BYTES * (len(values) + len(feature.encode_texts(values.cast(pa.string()).fill_null("")).indices))
    kind, shape = feature.request_type
    return int(values.nbytes + TEXT_BYTES * len(values) if kind == "string" else ITEM_BYTES * prod(shape) * len(values))


class JoinedTables(Document):
    """Describes the blob with a pipeline's joined tables. Each is stored like a snapshot's feature, under its index.

    Its row under the key NOBODY has the values for an id that it lacks.
    """

    tables: list[JoinedTable] = []
    sizes: list[int] = []  # the bytes of each in a server's memory


@dataclass(frozen=True)
class Bundle:
    schema: Schema
    sent: Collection[str] = ()
    snapshot: Stored | None = None
    joined: JoinedTables = field(default_factory=JoinedTables)
    joined_rows: Stored | None = None
    logged: LoggedTypes = field(default_factory=LoggedTypes)

    @cached_property
    def signatures(self) -> Signatures:
        return Signatures(self.schema, self.joined.tables, self.sent)

    @property
    def from_history(self) -> list[Counter | ItemSequence]:
        return [feature for feature in self.schema.from_history if feature.name not in self.sent]

    def snapshot_parts(self, feature: str, columns: list[str] | None = None) -> Iterator[pa.Table]:
        """Yield a feature's rows, a range of keys at a time and in their order."""
        assert self.snapshot
        ranges = self.snapshot.contents.ranges
        return (self.snapshot.read(feature, number, ranges, columns) for number in range(ranges))

    def rows_of(self, table: JoinedTable) -> pa.Table:
        assert self.joined_rows
        return self.joined_rows.read(str(table.join))

    def sizes(self) -> dict[str, int]:
        """Estimate what each part takes of a server's memory, in bytes."""
        titles = (", ".join(table.columns) for table in self.joined.tables)
        sizes = dict(zip(titles, self.joined.sizes, strict=True))
        for feature in self.from_history:
            assert self.snapshot
            rows, keys = self.snapshot.contents.rows[feature.name], self.snapshot.contents.keys[feature.name]
            values = 4 * feature.width * rows if isinstance(feature, Counter) else KEY_BYTES * keys + ITEM_BYTES * rows
            sizes[feature.name] = KEY_BYTES * keys + values
        return sizes

    def require_within(self, most_gb: float) -> None:
        if sum((sizes := self.sizes()).values()) > most_gb * 1e9:
            raise too_large(sizes, most_gb)


def too_large(sizes: dict[str, int], most_gb: float) -> InputError:
    largest = "; ".join(f"{name}, {sizes[name] / 1e9:.3g} GB" for name in sorted(sizes, key=lambda n: -sizes[n])[:3])
    return InputError(
        f"The export would carry more features than the {most_gb:g} GB of serving.max_bundle_gb: {largest}. "
        "Raise that if the model servers have the memory, or list in serving.sent what callers are to send."
    )


@dataclass(frozen=True)
class SampleRequest:
    signature: str
    inputs: dict[str, list[Any]]
    rows: pa.Table  # with all that a record is made of, but labels


def sample_requests(bundle: Bundle, sample: pa.Table) -> list[SampleRequest]:
    """Return the raw rows as one request, and then as a few to `rank`, each of which has one row's user for all."""
    logged = {column: whole(sample[name]) for column, name in bundle.schema.inputs.items()}
    outlines = [(DEFAULT, logged, set[str]()), *_rank_requests(bundle, logged, len(sample))]
    looked_up = {
        feature.name: _looked_up(
            bundle, feature, np.concatenate([keys_by(feature.by, sent) for _, sent, _ in outlines])
        )
        for feature in bundle.schema.from_history
    }
    requests, start = [], 0
    for signature, columns, once in outlines:
        count = len(next(iter(columns.values())))
        columns |= {name: values.slice(start, count) for name, values in looked_up.items()}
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
    inputs = {}
    for feature in [feature for feature in schema.from_history if feature.name in bundle.sent]:
        keys = keys_by(feature.by, {column: whole(rows[schema.inputs[column]]) for column in feature.by})
        inputs[names[feature.name]] = _as_sent(bundle, feature.name, _looked_up(bundle, feature, keys))
    return inputs


def _rank_requests(bundle: Bundle, logged: Columns, count: int) -> Iterator[tuple[str, Columns, set[str]]]:
    """Yield each request's columns, joined ones included, and the names of those that it has once."""
    sent, tables = bundle.signatures.columns[RANK], [(table, bundle.rows_of(table)) for table in bundle.joined.tables]
    users = [column for feature in bundle.schema.sequences for column in feature.by or [feature.name] if column in sent]
    # A server that batches refuses inputs of unequal lengths. Only an export with a snapshot rules those out.
    once = set(users or sent[:1]) if bundle.snapshot and set(users or sent[:1]) < set(sent) else set()
    available = dict(logged)
    for table, rows in tables:  # A key that is no feature is not in the sample.
        some = rows[IDS].take(np.arange(count) * len(rows) // count).combine_chunks()
        available |= {key: some.field(key) for key in table.keys if key not in available}
    for start in range(0, min(count, RANK_REQUESTS * CANDIDATES), CANDIDATES):
        at = np.arange(start, min(start + CANDIDATES, count))
        columns = {
            name: values.take(np.full_like(at, start) if name in once else at) for name, values in available.items()
        }
        for table, rows in tables:
            known = whole(rows[KEY])
            matches = pc.index_in(keys_by(table.keys, columns), known).fill_null(known.index(NOBODY).as_py())
            columns |= {name: whole(rows[value_column(name)]).take(matches) for name in table.columns}
        yield RANK, columns, once


def _looked_up(bundle: Bundle, feature: Counter | ItemSequence, keys: Keys) -> pa.Array:
    """Return a counter's numbers for each key, or a sequence's items as text and newest first."""
    assert bundle.snapshot
    parts = bundle.snapshot_parts(feature.name)
    rows = pa.concat_tables(part.filter(pc.is_in(part[KEY], pa.array(keys))) for part in parts)
    if isinstance(feature, Counter):
        aggregator, cutoff = CounterAggregator(feature, grain=1), bundle.snapshot.contents.until
        return aggregator.timeline(rows, cutoff, aggregator.event_schema.empty_table()).at(
            keys, np.full_like(keys, cutoff)
        )
    items: dict[int, list[str]] = {}
    for key, item in zip(rows[KEY].to_pylist(), rows[ITEM].to_pylist(), strict=True):
        items.setdefault(key, []).insert(0, item)
    return pa.array([items.get(key, []) for key in keys.tolist()], pa.list_(pa.string()))


def _as_sent(bundle: Bundle, column: str, values: pa.Array) -> list[Any]:
    feature = bundle.signatures.features[column]
    if isinstance(feature, ItemSequence) and feature.by:
        return [
            feature.separator.join(items if feature.keep == "first" else items[::-1]) for items in values.to_pylist()
        ]
    return feature.as_sent(values.to_pylist())


def _for_records(bundle: Bundle, columns: Columns) -> pa.Table:
    rows = {name: columns[column] for column, name in bundle.schema.inputs.items()}
    for feature in bundle.schema.from_history:
        values = columns[feature.name]
        if isinstance(feature, ItemSequence):
            keys, at = encode_values(feature.of, values.flatten())
            values = relisted(values, pa.array(keys[at]))
        rows[history_column(feature.name)] = values
    return pa.table(rows)
