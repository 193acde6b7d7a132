"""Pairs each counter and sequence of a spec with the code that computes it."""

import numpy as np
import pyarrow as pa

from freshrank.features.counters import Counter
from freshrank.features.keys import Keys
from freshrank.features.remembered import NOBODY, combined_keys, id_keys
from freshrank.history.clock import SLACK, Clock
from freshrank.history.counting import Counting
from freshrank.history.events import Impressions
from freshrank.history.recalling import Recalling
from freshrank.logs.faults import whole
from freshrank.logs.times import Micros
from freshrank.periods import Period
from freshrank.records.schema import UNKNOWN_LABEL, Schema, label_column

Memory = Counting | Recalling


def memories_of(schema: Schema, clock: Clock) -> list[Memory]:
    return [
        Counting(feature, clock.grain)
        if isinstance(feature, Counter)
        else Recalling(feature, clock.grain, schema.labels.index(feature.when))
        for feature in schema.remembered
    ]


def reach_of(schema: Schema, clock: Clock) -> int:
    """Return how far back from its period's start the events can be that a row's features depend on."""
    return max(max(memory.windows) for memory in memories_of(schema, clock)) + clock.lag + 3 * SLACK


def keys_of(rows: pa.Table, schema: Schema) -> dict[str, Keys]:
    """Return each row's key for each remembered feature. The columns are named after the model's inputs."""
    columns = {column for feature in schema.remembered for column in feature.by}
    parts = {column: id_keys(column, whole(rows[schema.inputs[column]])) for column in columns}
    return {each.name: combined_keys(each.by, [parts[column] for column in each.by]) for each in schema.remembered}


def events_of(
    memory: Memory, rows: pa.Table, keys: Keys, times: Micros, period: Period, schema: Schema, clock: Clock
) -> pa.Table:
    """Reduce some rows of a period to events. A row from before its period counts from when that began.

    A null adds nothing to its label's count, and a row whose labels are all null is no impression either.
    """
    feature, labels = memory.feature, np.column_stack([rows[label_column(name)].to_numpy() for name in schema.labels])
    counted = (keys != NOBODY) & (times < clock.end(period) + SLACK) & (labels != UNKNOWN_LABEL).any(1)
    items = [] if isinstance(feature, Counter) else [schema.inputs[feature.of]]
    by = [schema.inputs[column] for column in feature.by]
    rows = rows.select(list({*by, *items})).filter(counted)
    impressions = Impressions(
        keys=keys[counted],
        ids=rows.select(by).rename_columns(feature.by),
        times=np.maximum(times[counted], clock.start(period)),
        labels=labels[counted] == 1,
        items=whole(rows[items[0]]) if items else None,
    )
    return memory.events_of(impressions)
