"""Days that are large for their shards: how they are cut and mixed, and how often their logs are read."""

from collections import Counter
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest

from freshrank.logs.parts import Part
from freshrank.records.manifest import File
from freshrank_jobs.extract import reader, scan
from tests.builders import DAY
from tests.jobs.extracting import rows_of
from tests.jobs.impressions import deliver, extracted, impressions, spec_for

ROWS, SHARD_ROWS, FILES = 24_000, 400, 12
FEATURES = {"numeric": ["n"]}


@pytest.fixture(autouse=True)
def reads(monkeypatch):
    """Counts how often each file is read. Each is a task of its own."""
    monkeypatch.setattr(scan, "SHARD_VALUES", 20 * SHARD_ROWS)
    monkeypatch.setattr(reader, "LEAST_TASK_BYTES", 1)
    counts, read = Counter(), Part.read
    monkeypatch.setattr(Part, "read", lambda part, *columns: counts.update([part.name]) or read(part, *columns))
    return counts


@pytest.fixture
def logged():
    return impressions(count=ROWS, users=5000).assign(n=range(ROWS))


def in_files(folder, rows, files=FILES, prefix="a"):
    for number, taken in enumerate(np.array_split(np.arange(len(rows)), files)):
        deliver(folder, rows.iloc[taken], name=f"{prefix}{number:03}.parquet")


def assert_each_row_once_in_time_order(settings, manifest, count=ROWS):
    """Returns the rows' numbers in each slice."""
    slices = [[int(row["numbers"][0]) for row in rows_of(settings, part)] for part in manifest.slices]
    assert [n for numbers in slices for n in sorted(numbers)] == list(range(count))
    shards = (shard for part in manifest.slices for shard in part.shards)
    listed = {file.name for shard in shards for file in vars(shard).values() if isinstance(file, File)}
    folder = settings.storage / "shop/records" / DAY / manifest.revision
    assert {file.name for file in folder.iterdir()} == {*listed, "manifest.json"}
    assert [path.name for path in folder.parents[1].iterdir()] == [DAY]
    return slices


ORDERS = {
    "time": lambda rows: rows,
    "user": lambda rows: rows.sort_values("user"),
    "label": lambda rows: rows.sort_values("clicked", kind="stable"),
    "label, and else at random": lambda rows: rows.sample(frac=1, random_state=0).sort_values("clicked", kind="stable"),
}


@pytest.mark.parametrize(("order", "files"), [*((order, FILES) for order in ORDERS), ("time", 200), ("user", 200)])
@pytest.mark.slow
def test_in_any_order_the_logs_are_read_once_into_the_same_slices_of_few_mixed_shards(
    settings, tmp_path, reads, logged, order, files
):
    in_files(tmp_path, ORDERS[order](logged), files)
    (manifest,) = extracted(settings, spec_for(tmp_path, features=FEATURES))
    assert list(reads.values()) == [1] * files
    slices = assert_each_row_once_in_time_order(settings, manifest)
    assert [set(logged["at"].dt.hour[numbers]) for numbers in slices[:23]] == [{hour} for hour in range(23)]
    assert len(slices[-1]) < len(slices[0]) / 3
    assert abs(np.corrcoef(slices[0][:100], range(100))[0, 1]) < 0.4
    for part in manifest.slices:
        assert sum(shard.rows < SHARD_ROWS / 8 for shard in part.shards) <= 1
        assert all(0.05 < shard.positives[0] / shard.rows < 0.45 for shard in part.shards if shard.rows > 100)


def test_counters_cost_no_second_read(settings, tmp_path, reads, logged):
    in_files(tmp_path, logged)
    history = {"counters": {"seen": {"by": "item"}}, "sequences": {"recent": {"by": "user", "of": "item"}}}
    (manifest,) = extracted(settings, spec_for(tmp_path, features=FEATURES | history))
    assert list(reads.values()) == [1] * FILES
    assert_each_row_once_in_time_order(settings, manifest)


def test_logs_in_time_order_are_shards_before_the_day_is_surveyed(settings, tmp_path, logged):
    in_files(tmp_path, logged)
    (manifest,) = extracted(settings, spec_for(tmp_path, features=FEATURES))
    shards = [shard for part in manifest.slices for shard in part.shards]
    assert sum(shard.rows for shard in shards if shard.records.name.startswith("task-")) > 0.95 * ROWS


@pytest.mark.parametrize(("copied", "again"), [(1800, 0), (1790, 1)], ids=["its own rows", "another task's"])
def test_only_a_task_whose_shard_turns_out_to_hold_copies_reads_again(settings, tmp_path, reads, logged, copied, again):
    in_files(tmp_path, logged)
    deliver(tmp_path, logged[:1800], name="a000.parquet")
    deliver(tmp_path, pd.concat([logged[copied : copied + 10], logged[1800:4000]]), name="a001.parquet")
    (manifest,) = extracted(settings, spec_for(tmp_path, {"id": "event"}, features=FEATURES))
    assert manifest.duplicates == 10
    assert reads.total() == FILES + again
    assert_each_row_once_in_time_order(settings, manifest)


@pytest.mark.parametrize("times", ["one hour", "dates", "none"])
def test_a_day_that_the_clock_cannot_cut_gets_equal_slices(settings, tmp_path, logged, times):
    midnight = pd.Timestamp(DAY, tz="UTC")
    in_files(tmp_path, logged.assign(at=midnight + (logged["at"] - midnight) * (1 / 24 if times == "one hour" else 0)))
    logs = {"id": "event"} | ({"time": None} if times == "none" else {})
    (manifest,) = extracted(settings, spec_for(tmp_path, logs, features=FEATURES))
    assert_each_row_once_in_time_order(settings, manifest)
    assert len(manifest.slices) == 20
    assert all(ROWS / 40 < part.rows < ROWS / 10 for part in manifest.slices)


def test_a_day_that_is_rewritten_and_has_grown_keeps_its_slices_and_their_digests(settings, tmp_path, logged):
    spec, early = spec_for(tmp_path, features=FEATURES), ROWS * 2 // 3 + 100
    in_files(tmp_path, logged[:early])
    (first,) = extracted(settings, spec)
    for file in (tmp_path / "logs" / DAY).iterdir():
        file.unlink()
    in_files(tmp_path, logged, 5, "b")
    (second,) = extracted(settings, spec)
    assert_each_row_once_in_time_order(settings, second)
    old, new = ([sum(shard.content for shard in part.shards) % 2**64 for part in m.slices] for m in (first, second))
    assert new[: len(old)] == old
    assert all(earlier.index < later.index for earlier, later in pairwise(second.slices))


def test_rows_with_long_lists_make_smaller_shards(settings, tmp_path, monkeypatch, logged):
    monkeypatch.setattr(scan, "SHARD_BYTES", 100_000)
    in_files(tmp_path, logged[:3000].assign(tags=lambda rows: rows.event + "|some tag" * 200), 3)
    (manifest,) = extracted(settings, spec_for(tmp_path, features=FEATURES | {"multi": {"tags": {}}}))
    assert_each_row_once_in_time_order(settings, manifest, 3000)
    assert max(shard.rows for part in manifest.slices for shard in part.shards) < 120
