"""What executors do in the shuffle, without Spark."""

from itertools import groupby
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from freshrank_jobs.extract import partitioning

PLACES = st.tuples(st.integers(0, 3), st.sampled_from("ab"), st.sampled_from([0, 64]), st.integers(0, 5))


def partitioned(places, starts, parts, batch_size):
    batches = []
    for (origin, _), run in groupby(range(len(places)), lambda n: (places[n][1:3], n // batch_size)):
        numbers = list(run)
        time, position = (np.array([places[n][at] for n in numbers]) for at in (0, 3))
        values = pa.table({"n": numbers})
        own = {"origin": origin, "time": time, "position": position, "values": values}
        batches.append(SimpleNamespace(day="d", part=True, for_shards={}, **own))
    layout, tasks = partitioning.DayLayout(0, parts, starts), [0] * parts * (len(starts) + 1)
    partitioner = partitioning.Partitioner({"d": layout}, tasks, partitioning.VALUES_A_CHUNK // 4)
    return {shard: table["n"].to_pylist() for shard, table in partitioning.gather(partitioner.partition(batches), {})}


@given(st.lists(PLACES, min_size=1, unique=True), st.lists(PLACES, max_size=4).map(sorted), st.integers(1, 40))
def test_each_row_lands_once_in_the_slice_of_its_place_however_the_rows_arrive(places, starts, parts):
    shards = partitioned(places, starts, parts, batch_size=1000)
    found = sorted((n, shard // parts) for shard, rows in shards.items() for n in rows)
    assert found == [(n, sum(place >= start for start in starts)) for n, place in enumerate(places)]
    assert partitioned(places, starts, parts, batch_size=3) == shards


def test_many_small_blocks_fill_a_slices_shards_evenly():
    shards = partitioned([(0, "a", 0, position) for position in range(1200)], [], parts=3, batch_size=4)
    assert [len(rows) for rows in shards.values()] == [400] * 3
    assert sorted(n for rows in shards.values() for n in rows) == list(range(1200))
