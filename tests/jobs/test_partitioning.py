"""What executors do in the shuffle, without Spark."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from hypothesis import given
from hypothesis import strategies as st

from freshrank_jobs.extract import direct, partitioning
from freshrank_jobs.extract.columns import TIME
from freshrank_jobs.extract.frames import BLOCK, PATH, POSITION
from freshrank_jobs.extract.survey import DAY

PLACES = st.tuples(st.integers(0, 3), st.sampled_from("ab"), st.sampled_from([0, 64]), st.integers(0, 5))


def partitioned(places, starts, parts, batch_size):
    time, file, block, position = zip(*places, strict=True)
    columns = {DAY: ["d"] * len(places), TIME: time, PATH: [f"file:///logs/{name}" for name in file]}
    rows = pa.table(columns | {BLOCK: block, POSITION: position, "n": range(len(places))})
    layout = partitioning.DayLayout(0, parts, starts, {})
    partitioner = partitioning.Partitioner(
        {"d": layout}, {}, [0] * parts * (len(starts) + 1), partitioning.VALUES_A_CHUNK // 4
    )
    return {
        shard: table["n"].to_pylist()
        for shard, table in partitioning.gather(partitioner.partition(rows.to_batches(batch_size)))
    }


@given(st.lists(PLACES, min_size=1, unique=True), st.lists(PLACES, max_size=4).map(sorted), st.integers(1, 40))
def test_each_row_lands_once_in_the_slice_of_its_place_however_the_rows_arrive(places, starts, parts):
    shards = partitioned(places, starts, parts, batch_size=1000)
    found = sorted((n, shard // parts) for shard, rows in shards.items() for n in rows)
    assert found == [(n, sum(place >= start for start in starts)) for n, place in enumerate(places)]
    assert partitioned(places, starts, parts, batch_size=3) == shards


def test_a_reader_gives_the_rows_asked_for_across_row_groups_and_backwards(tmp_path, monkeypatch):
    monkeypatch.setattr(direct, "VALUES_A_READ", 7)
    pq.write_table(pa.table({"unused": np.zeros(100), "n": np.arange(100)}), tmp_path / "f", row_group_size=30)
    reader = direct.DirectReader(tmp_path / "f", {"n": pa.int64()})
    for rows in ([35, 36], [37, 59, 60, 61, 99], [0], range(100)):
        assert reader.take(np.array(rows)).to_pydict() == {"n": list(rows)}


def test_many_small_blocks_fill_a_slices_shards_evenly():
    shards = partitioned([(0, "a", 0, position) for position in range(1200)], [], parts=3, batch_size=4)
    assert [len(rows) for rows in shards.values()] == [400] * 3
    assert sorted(n for rows in shards.values() for n in rows) == list(range(1200))
