"""The reference workload, in the forms that the contenders read."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from freshrank.evaluation.scored import Array
from freshrank.features.keys import Keys, value_keys
from freshrank.periods import shifted
from freshrank.records.manifest import Slice
from freshrank.records.schema import ROW_ID, Schema, label_column
from freshrank.records.shards import write_shard
from freshrank.spec import Spec
from freshrank.spec.features import Features
from freshrank.spec.logs import Logs
from freshrank_jobs.simulate.draws import zipf
from freshrank_jobs.simulate.reference import EXPONENT, NUMERIC, VALUES, Reference

DAY = "2026-01-01"
BATCH_SIZE = 4096
SPEC = Spec(
    name="reference",
    logs=Logs(path="{day}"),
    labels={"click": "clicked"},
    features=Features(categorical=list(VALUES), numeric=NUMERIC),
)
SCHEMA = Schema.of(SPEC)
SEQUENCE = "seen"


@dataclass(frozen=True)
class Scale:
    share: float  # of each benchmark's rows
    rounds: int

    def rows(self, in_full: int) -> int:
        return round(in_full * self.share)

    def batches(self, in_full: int) -> int:
        """Return the rows of this many whole batches."""
        return max(self.rows(in_full), 2) * BATCH_SIZE


@dataclass(frozen=True)
class Part:
    rows: pa.Table
    slices: list[Slice]

    @property
    def labels(self) -> Array:
        return np.asarray(self.rows["clicked"].to_numpy(), np.float32)

    def ids(self) -> Array:
        """Return each value's index in its feature's vocabulary, and then those of a sequence's items."""
        columns = [self.rows[name].to_numpy() for name in VALUES]
        if SEQUENCE in self.rows.column_names:
            items = pc.list_flatten(pc.split_pattern(self.rows[SEQUENCE], "|")).cast(pa.int64())
            columns.append(items.to_numpy().reshape(len(self.rows), -1))
        return np.column_stack(columns).astype(np.int64)

    def numbers(self) -> Array:
        return np.column_stack([self.rows[name].to_numpy() for name in NUMERIC])


def make_part(records: Path, number: int, rows: int, slices: int = 1, spec: Spec = SPEC) -> Part:
    """A day of rows, in memory and as gzip shards written by extraction's own encoder."""
    day = shifted(DAY, number)
    table = pa.concat_tables(Reference(seed=0, rows=rows).day(number, day))
    table = table.append_column(label_column("click"), table["clicked"].cast(pa.int8()))
    if sequence := spec.features.sequences.get(SEQUENCE):
        items = zipf(np.random.default_rng(number), VALUES[sequence.of], rows * sequence.length, EXPONENT)
        lists = pa.ListArray.from_arrays(np.arange(rows + 1) * sequence.length, pa.array(items).cast(pa.string()))
        table = table.append_column(SEQUENCE, pc.binary_join(lists, sequence.separator))
    size, with_ids = -(-rows // slices), table.append_column(ROW_ID, pa.array(range(rows), pa.int64()))
    shards = [
        write_shard(with_ids.slice(start, size), Schema.of(spec), day, records / day / "benchmark" / str(start))
        for start in range(0, rows, size)
    ]
    return Part(table, [Slice(day=day, index=at, revision="benchmark", shards=[s]) for at, s in enumerate(shards)])


def with_text_ids(table: pa.Table) -> pa.Table:
    columns = {name: as_hex(table[name].to_numpy()) if name in VALUES else table[name] for name in table.column_names}
    return pa.table(columns | {"shown_at": table["shown_at"].cast(pa.timestamp("us", "UTC"))})


def as_hex(numbers: np.typing.NDArray[np.int64]) -> pa.Array:
    """Hash each number to eight hexadecimal digits, as Criteo's ids are."""
    digits = (numbers.astype(np.uint32) * np.uint32(2654435761)).tobytes().hex().encode()
    return pa.array(np.frombuffer(digits, "S8"), pa.binary()).cast(pa.string())


@cache
def vocabulary() -> tuple[Keys, Array]:
    """Return every value's key, sorted, and its index in its feature's vocabulary."""
    keys = np.concatenate([value_keys(name, pa.array(np.arange(n)).cast(pa.string())) for name, n in VALUES.items()])
    order = np.argsort(keys)
    return keys[order], np.concatenate([np.arange(size, dtype=np.int32) for size in VALUES.values()])[order]
