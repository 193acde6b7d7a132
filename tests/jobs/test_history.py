import random
import shutil
from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow.parquet as pq
import pytest

from freshrank.errors import DamagedError
from freshrank.lifecycle.quarantine import Decision, in_force
from freshrank.lifecycle.versions import Version
from freshrank.operations.retention import apply_retention
from freshrank.state.quarantine import Quarantine
from freshrank.state.runs import Versions
from freshrank_jobs.context import Context
from freshrank_jobs.extract import history
from freshrank_jobs.stages.extract import extract
from tests.builders import dataset_named, described_run, make_spec, manifests_of
from tests.jobs import brute_force
from tests.jobs.brute_force import DAY, key_of, midnight
from tests.jobs.extracting import rows_of, write

pytestmark = pytest.mark.usefixtures("spark")
HOUR, LENGTH, LABELS = timedelta(hours=1), 4, ("clicked", "liked")
FEATURES = {
    "categorical": ["item", "topic"],
    "numeric": ["n"],
    "counters": {
        "item_stats": {"by": "item", "windows": ["1h", "2d"]},
        "taste": {"by": ["user", "topic"], "windows": ["5h"]},
    },
    "sequences": {"recent": {"by": "user", "of": "item", "when": "like", "length": LENGTH, "window": "30h"}},
}


class World:
    """Logs of a few days around a change of the clocks, and what has been extracted of them."""

    def __init__(self, settings, folder, zone="UTC", first=date(2026, 3, 27), refresh=None, delay=None, flat=False):
        self.settings, self.folder, self.zone, self.first, self.flat = settings, folder, zone, first, flat
        self.step = refresh and timedelta(minutes=refresh)
        self.lag = timedelta(minutes=(delay or 0) + (15 if refresh else 360))
        logs = {"path": f"{folder}/logs" + "/{day}" * (not flat), "time": "at", "timezone": zone}
        self.sections = {
            "logs": logs | {"label_delay": delay and f"{delay}m"},
            "labels": {"click": "clicked", "like": "liked"},
            "features": FEATURES | {"refresh": refresh and f"{refresh}m"},
        }
        self.days, self.workspace = {}, Context(settings, make_spec(), "").workspace

    def deliver(self, offset, seed, count=150):
        rng, day = random.Random(seed), self.first + offset * DAY
        start, end = midnight(day, self.zone), midnight(day + DAY, self.zone)

        def moment():
            at = start + (end - start) * rng.random()
            if rng.random() < 0.5:  # Ties, and rows that are exactly on a cutoff or a window's edge.
                at = start + (at - start) // HOUR * HOUR
            return at + rng.choice([-30, -3, 3, 30]) * HOUR if not self.flat and rng.random() < 0.08 else at

        self.store(
            offset,
            [
                {
                    "n": 1000 * offset + n,
                    "day": day,
                    "at": moment(),
                    "user": rng.choice(["", "a", "a", "a", "b", "c", f"rare{rng.randrange(30)}"]),
                    "item": rng.choice(["", "1", "1", "2", *(str(rng.randrange(40)) for _ in range(3))]),
                    "topic": rng.choice("xy"),
                    "clicked": int(rng.random() < 0.3),
                    "liked": int(rng.random() < 0.6),
                }
                for n in range(count)
            ],
        )

    def store(self, offset, rows):
        self.days[offset] = rows
        write(self.folder / f"logs/{self.name(offset)}/part.parquet", rows)

    def name(self, offset):
        return str(self.first + offset * DAY)

    def extract(self, offset, history="all"):
        self.spec = spec = make_spec(**self.sections, train={"history": history})
        self.source = extract(Context(self.settings, spec, self.name(offset)))
        self.dataset = dataset_named(self.workspace, self.source)
        slices = [part for manifest in manifests_of(self.workspace, self.source) for part in manifest.slices]
        return {int(row["numbers"][0]): row for row in rows_of(self.settings, *slices)}

    def expected(self, row, counted):
        cutoff = brute_force.cutoff_for(row, self.zone, self.step, self.lag)
        item, taste, user = (
            brute_force.earlier(counted, row, by, cutoff, self.zone) for by in (["item"], ["user", "topic"], ["user"])
        )
        items = brute_force.sequence(user, cutoff, 30 * HOUR, "liked", LENGTH)
        numbers = [
            *brute_force.counter(item, cutoff, [HOUR, 2 * DAY], LABELS),
            *brute_force.counter(taste, cutoff, [5 * HOUR], LABELS),
            *(len(items), items.count(row["item"])),
        ]
        return numbers, [key_of("item", each) for each in items]

    def check(self, found, offsets, uncounted=()):
        counted = [row for offset, rows in self.days.items() if offset not in uncounted for row in rows]
        for row in (row for offset in offsets for row in self.days[offset]):
            numbers, items = self.expected(row, counted)
            np.testing.assert_allclose(found[row["n"]]["numbers"][1:], numbers, err_msg=str(row))
            assert found[row["n"]]["sequences"][: len(items)] == items, row

    def snapshot(self, feature):
        return pq.read_table(self.workspace.root / self.dataset.snapshot / feature).to_pylist()


@pytest.fixture
def world(settings, tmp_path):
    made = World(settings, tmp_path, refresh=60)
    for offset in range(4):
        made.deliver(offset, offset, 100)
    return made


@pytest.mark.parametrize(
    ("seed", "options"),
    [
        (1, {"zone": "Europe/Paris", "refresh": 120, "delay": 100}),
        (2, {"zone": "America/New_York", "first": date(2025, 10, 30), "flat": True}),
        (3, {"zone": "Asia/Kathmandu", "refresh": 30, "delay": 1500}),
    ],
)
def test_each_row_has_what_a_loop_over_the_earlier_rows_gives(settings, tmp_path, monkeypatch, seed, options):
    world, rng = World(settings, tmp_path, **options), random.Random(seed)
    for offset in range(4):
        world.deliver(offset, rng.random())
    world.check(world.extract(3), range(4))
    for offset, rows_a_range in ((4, 1000), (6, 10**6)):  # A day is missing, and the number of ranges changes.
        monkeypatch.setattr(history, "MOST_ROWS_A_RANGE", rows_a_range)
        world.deliver(offset, rng.random())
        world.check(world.extract(offset, "2d"), [offset])
    world.deliver(3, rng.random())
    world.check(found := world.extract(6), world.days)
    numbers = np.array([row["numbers"] for row in found.values()])
    assert (np.nanstd(numbers, 0) > 0).all()


def test_neither_a_rows_own_labels_nor_later_rows_change_its_features(world):
    before, noon = world.extract(3), datetime(2026, 3, 29, 12, tzinfo=UTC)
    rows = [row for own in world.days.values() for row in own]
    noon = min(row["at"] for row in rows if row["at"] >= noon)
    for offset, own in world.days.items():
        flipped = [row | {"clicked": 1 - row["clicked"], "liked": 1 - row["liked"]} for row in own]
        changed = [new if old["at"] >= noon else old for old, new in zip(own, flipped, strict=True)]
        world.store(offset, [row | {"item": "1", "user": "a"} if row["at"] > noon else row for row in changed])
    after = world.extract(3)

    def is_same(row):
        old, new = (found[row["n"]] for found in (before, after))
        items = int(old["numbers"][-2])
        same_numbers = np.array_equal(old["numbers"], new["numbers"], equal_nan=True)
        return same_numbers and old["sequences"][:items] == new["sequences"][:items]

    assert all(is_same(row) for row in rows if row["at"] <= noon)
    assert not all(map(is_same, rows))


def test_a_quarantined_day_is_taken_out_of_later_days_and_snapshots_until_it_is_readmitted(world):
    quarantine = Quarantine(world.workspace)
    world.extract(3)
    first = world.dataset
    for offset, revision in ((2, first.revisions[world.name(2)]), (1, None)):
        quarantine.record(Decision(day=world.name(offset), revision=revision, action="exclude", reason="bots"))
    world.check(world.extract(3), [0, 3], uncounted=[1, 2])
    assert world.dataset.revisions[world.name(0)] == first.revisions[world.name(0)]
    assert world.dataset.revisions[world.name(2)] != first.revisions[world.name(2)]
    assert world.name(2) in in_force(quarantine.decisions(), world.dataset.revisions)
    late = midnight(world.first + 4 * DAY, "UTC")
    assert sum(row["impressions_2d"] for row in world.snapshot("item_stats")) == sum(
        bool(row["item"]) and late - 2 * DAY <= max(row["at"], midnight(row["day"], "UTC")) < late
        for row in (*world.days[0], *world.days[3])
    )
    for offset in (1, 2):
        quarantine.record(Decision(day=world.name(offset), action="readmit", reason="fine"))
    world.extract(3)
    assert world.dataset == first


def test_a_day_beyond_history_is_taken_out_too_and_a_new_day_reads_no_older_logs(world):
    world.extract(2)
    world.check(world.extract(3), [3])
    assert world.dataset.bytes_read == (world.folder / f"logs/{world.name(3)}/part.parquet").stat().st_size
    Quarantine(world.workspace).record(Decision(day=world.name(1), action="exclude", reason="bots"))
    world.check(world.extract(3, "2d"), [2, 3], uncounted=[1])


def test_the_snapshot_is_parquet_with_the_ids_as_text(world):
    world.extract(3)
    counted, end = [row for own in world.days.values() for row in own], midnight(world.first + 4 * DAY, "UTC")
    before = brute_force.earlier(counted, {"user": "a"}, ["user"], end, "UTC")
    items = [row["item"] for row in world.snapshot("recent") if row["ids"] == {"user": "a"}]
    assert items[::-1] == brute_force.sequence(before, end, 30 * HOUR, "liked", LENGTH)
    (row,) = (row for row in world.snapshot("item_stats") if row["ids"] == {"item": "1"})
    before = brute_force.earlier(counted, {"item": "1"}, ["item"], end, "UTC")
    names = [f"{name}_{window}" for window in ("1h", "2d") for name in ("impressions", "click_count", "like_count")]
    numbers = [(end - row["first_seen"]) / HOUR, *(row[name] for name in names)]
    assert numbers == brute_force.counter(before, end, [HOUR, 2 * DAY], LABELS)


@pytest.mark.parametrize("kind", ["events", "snapshots"])
def test_a_damaged_file_is_named_and_deleting_its_folder_is_the_cure(world, kind):
    world.extract(2)
    for file in world.workspace.root.glob(f"{kind}/*/*/taste/*.parquet"):
        file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(DamagedError, match=rf"{kind}/.*\.parquet is damaged.* Delete \S*{kind}/"):
        world.extract(3)
    shutil.rmtree(world.workspace.root / kind)
    world.check(world.extract(3), range(4))


def test_retention_keeps_the_events_of_every_day_within_history_or_they_would_be_read_again(world):
    for offset in range(4, 10):
        world.deliver(offset, offset, 30)
    world.extract(9)
    spec = make_spec(**world.sections)
    apply_retention(world.settings, spec, datetime.now(UTC) + 400 * DAY)
    assert len(world.workspace.blobs.find("events/*/*")) == 10


def test_a_snapshot_is_not_gone_on_from_if_events_that_must_leave_its_windows_are_gone(world):
    world.extract(1)
    for offset in range(4, 9):
        world.deliver(offset, offset, 30)
    world.extract(8)
    shutil.rmtree(world.workspace.root / "events" / world.name(1))
    Quarantine(world.workspace).record(Decision(day=world.name(2), action="exclude", reason="bots"))
    world.check(world.extract(8, "2d"), [8], uncounted=[1, 2])


def test_a_run_for_a_day_that_is_under_way_has_no_cutoff_in_the_future(settings, tmp_path):
    world = World(settings, tmp_path, first=datetime.now(UTC).date(), refresh=60)
    world.deliver(0, 0)
    world.extract(0)
    assert timedelta() <= datetime.now(UTC) - world.dataset.snapshot_cutoff < 2 * HOUR


def test_hourly_runs_give_what_an_hourly_refresh_of_daily_ones_does(settings, tmp_path):
    world, hours = World(settings, tmp_path, "Asia/Kolkata", refresh=60, flat=True), {}
    world.deliver(0, 0, 400)
    for row in world.days[0]:
        hours.setdefault(f"{row['at'].astimezone(ZoneInfo(world.zone)):%Y-%m-%d/%H}", []).append(row)
    for hour, rows in hours.items():
        write(tmp_path / f"hours/{hour}/part.parquet", rows)
    world.sections["logs"]["path"] = f"{tmp_path}/hours/{{day}}/{{hour}}"
    world.sections["features"] = FEATURES | {"refresh_lag": "15m"}
    world.name = lambda hour: f"{world.first}T{hour}"
    for hour in (20, 21, 23):
        found = world.extract(hour)
    world.check(found, [0])


@pytest.mark.parametrize(
    ("schedule", "hours"), [({"cron": "30 9 * * *", "window": "2h"}, 11.5), ({"cron": "0 0 * * *", "window": "1h"}, 1)]
)
def test_the_lag_follows_the_schedule(settings, tmp_path, schedule, hours):
    world = World(settings, tmp_path)
    world.sections["schedule"], world.lag = schedule, hours * HOUR
    for offset in range(3):
        world.deliver(offset, offset)
    world.check(world.extract(2), range(3))


def test_the_rows_of_a_weekly_schedule_see_the_snapshot_of_its_last_run(settings, tmp_path):
    world = World(settings, tmp_path)  # from a Friday
    world.sections["schedule"] = {"cron": "0 1 * * SUN"}
    for offset in range(5):
        world.deliver(offset, offset, 60)
    found, counted = world.extract(4), [row for rows in world.days.values() for row in rows]
    sunday = midnight(world.first + 2 * DAY, "UTC")
    for row in (row for row in world.days[4] if row["at"] > sunday + DAY):
        shown = brute_force.earlier(counted, row, ["item"], sunday, "UTC")
        expected = brute_force.counter(shown, sunday, [HOUR, 2 * DAY], LABELS)
        np.testing.assert_allclose(found[row["n"]]["numbers"][1:8], expected)


@pytest.mark.parametrize("snapshots", ["kept", "lost"])
def test_an_edit_keeps_the_counters_and_sequences_that_it_does_not_touch(world, snapshots):
    world.extract(2)
    run = described_run(world.workspace, world.name(2), spec=world.spec)
    Versions(world.workspace).add(Version(1, world.name(2), run.name, "promoted"))
    if snapshots == "lost":
        shutil.rmtree(world.workspace.root / "snapshots")
    added = {"user_stats": {"by": "user", "windows": ["7d"]}}
    world.sections["features"] = world.sections["features"] | {"counters": FEATURES["counters"] | added}
    world.deliver(4, 4, 100)
    for offset in (3, 4):
        found = world.extract(offset, history="1d")
        for row in found.values():
            del row["numbers"][-6:-2]
        world.check(found, [offset])
    counted = sum(row["impressions_7d"] for row in world.snapshot("user_stats"))
    end = midnight(world.first + 5 * DAY, "UTC")
    assert counted == sum(bool(row["user"]) and row["at"] < end for offset in (3, 4) for row in world.days[offset])
