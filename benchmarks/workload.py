"""The reference workload, in the forms that the contenders read."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from freshrank.periods import shifted
from freshrank.records.keys import value_keys
from freshrank.records.manifest import Slice
from freshrank.records.schema import Schema, label_column
from freshrank.records.shards import write_shard
from freshrank.spec import Features
from freshrank_jobs.simulate.reference import NUMERIC, VALUES, Reference
from freshrank_models.key_map import KeyMap

BATCH_SIZE = 4096
SCHEMA = Schema(features=Features(categorical=list(VALUES), numeric=NUMERIC), labels=["click"])
SHARDS = 4


@dataclass(frozen=True)
class Part:
    rows: pa.Table
    slices: list[Slice]


def make_part(records: Path, number: int, rows: int) -> Part:
    """A day of rows, in memory and as gzip shards written by extraction's own encoder."""
    day = shifted("2026-01-01", number)
    table = pa.concat_tables(Reference(seed=0, rows=rows).day(number, day))
    labelled = table.append_column(label_column("click"), table["clicked"].cast(pa.int8()))
    size = -(-rows // SHARDS)
    shards = [
        write_shard([labelled.slice(start, size)], SCHEMA, day, records / day / "benchmark" / str(start), start)
        for start in range(0, rows, size)
    ]
    return Part(table, [Slice(day=day, index=0, revision="benchmark", shards=shards)])


def every_key() -> KeyMap:
    """All values are admitted, so that our table is as large as the baseline's, however few rows are learnt."""
    keys = [value_keys(name, pa.array(np.arange(size)).cast(pa.string())) for name, size in VALUES.items()]
    return KeyMap(SCHEMA.fields, np.sort(np.concatenate(keys)))
