"""What an export carries beside the model: a snapshot, and the parts of joined tables that features come from."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from math import prod

import pyarrow as pa

from freshrank.errors import InputError
from freshrank.features.base import Feature, ListFeature
from freshrank.features.categorical import Categorical
from freshrank.features.counters import Counter
from freshrank.features.remembered import KeyColumn
from freshrank.features.sequences import ItemSequence
from freshrank.history.files import Stored
from freshrank.records.interface import LoggedTypes
from freshrank.records.schema import Schema
from freshrank.records.signatures import JoinedTable, Signatures
from freshrank.storage.documents import Document

TABLES = "tables.json"
# What a server takes for a key, for a short text, and for a number or an index.
KEY_BYTES, TEXT_BYTES, ITEM_BYTES = 8, 24, 4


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
    def remembered(self) -> list[Counter | ItemSequence]:
        return [feature for feature in self.schema.remembered if feature.name not in self.sent]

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
        sizes = {
            ", ".join(table.columns): size for table, size in zip(self.joined.tables, self.joined.sizes, strict=True)
        }
        for feature in self.remembered:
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
