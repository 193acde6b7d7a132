"""Part of a day never passes for the day, and a sound day does not wait for ever."""

import os
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from freshrank.logs.source import Source
from freshrank.spec.logs import Logs
from tests.builders import DAY, make_spec
from tests.terminal import Terminal

START, ALL_DAY = datetime.fromisoformat(DAY).replace(tzinfo=UTC), range(24)


def at(hour):
    """Hours are counted from the start of DAY, so its scheduled run is at 25."""
    return START + timedelta(hours=float(hour))


def put(path, written, hours=(), rows_an_hour=30, pattern="%Y-%m-%d %H:%M:%S"):
    times = (at(hour + row / rows_an_hour) for hour in hours for row in range(rows_an_hour))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("at,user\n" + "".join(f"{time:{pattern}},ann\n" for time in times))
    os.utime(path, (0, at(written).timestamp()))


def put_hours(folder, hours, layout="{at:%Y-%m-%d}/hour={at:%H}/part.csv", marked=False):
    """Each hour is written just after it ends."""
    for hour in hours:
        put(file := folder / layout.format(at=at(hour)), hour + 1.1, [hour])
        if marked:
            put(file.with_name("_SUCCESS"), hour + 1.1)


LAYOUTS = {
    "{day}": "{at:%Y-%m-%d}/hour={at:%H}/part.csv",
    "{day}/*/*.csv": "{at:%Y-%m-%d}/hr={at.hour}/part.csv",
    "{year}/{month}/{day}": "{at:%Y/%m/%d/%H}/part.csv",
    "log-{day}-*": "log-{at:%Y-%m-%d-%H}.csv",
}


@pytest.mark.parametrize("time", ["at", None])
@pytest.mark.parametrize("path", LAYOUTS)
@pytest.mark.parametrize(
    ("hours", "now", "arrived"),
    [
        (ALL_DAY, 25, True),
        ([0], 25, False),
        (range(23), 25, False),
        (range(23), 99, False),
        ([*range(23), 24], 25.5, False),
        ([*range(23), 24], 28, True),
        ([*range(13), *range(14, 24)], 25, False),
        ([*range(13), *range(14, 24)], 28, True),
    ],
)
def test_a_day_waits_for_its_hours_until_the_writer_has_had_time_and_has_gone_on(
    tmp_path, time, path, hours, now, arrived
):
    put_hours(tmp_path, [*range(-24, 0), *hours], LAYOUTS[path], marked=True)
    assert Source(Logs(path=f"{tmp_path}/{path}", time=time)).has_arrived(DAY, at(now)) is arrived


@pytest.mark.parametrize("time", ["at", None])
@pytest.mark.parametrize(("hours", "arrived"), [([0], False), (range(20), False), (ALL_DAY, True)])
def test_a_first_day_needs_every_hour(tmp_path, time, hours, arrived):
    put_hours(tmp_path, hours, marked=True)
    assert Source(Logs(path=f"{tmp_path}/{{day}}", time=time)).has_arrived(DAY, at(25)) is arrived


@pytest.mark.parametrize("time", ["at", None])
@pytest.mark.parametrize(("marked", "arrived"), [(15.2, False), (24.5, True)])
def test_a_days_marker_counts_only_if_it_was_written_after_the_day(tmp_path, time, marked, arrived):
    put(tmp_path / DAY / "part.csv", 15.1, range(15))
    put(tmp_path / DAY / "_SUCCESS", marked)
    assert Source(Logs(path=f"{tmp_path}/{{day}}", time=time)).has_arrived(DAY, at(25)) is arrived


def test_a_marker_does_not_vouch_for_files_that_come_after_it(tmp_path):
    put(tmp_path / DAY / "_SUCCESS", 24.98)
    put(tmp_path / DAY / "part.csv", 24.99, ALL_DAY)
    assert "still being written" in Source(Logs(path=f"{tmp_path}/{{day}}")).shortfall(DAY, at(25))


@pytest.mark.parametrize(
    ("path", "layout"),
    [
        ("*/{day}", "REGION/{at:%Y-%m-%d}/{at:%H}.csv"),
        ("{day}", "{at:%Y-%m-%d}/REGION/{at:%H}.csv"),
        ("{day}", "{at:%Y-%m-%d}/REGION/hour={at:%H}/part.csv"),
    ],
)
def test_a_day_waits_for_a_region_that_other_days_have(tmp_path, path, layout):
    logs = Logs(path=f"{tmp_path}/{path}", time="at")
    for region, last in (("region=1", 24), ("region=2", 0)):
        put_hours(tmp_path, range(-48, last), layout.replace("REGION", region), marked=True)
    assert "lacks region=2" in Source(logs).shortfall(DAY, at(25))
    assert Source(logs).has_arrived(DAY, at(28))
    put_hours(tmp_path, ALL_DAY, layout.replace("REGION", "region=2"), marked=True)
    assert Source(logs).has_arrived(DAY, at(25))


@pytest.mark.parametrize("pattern", [None, "d/M/yyyy H:mm"])
@pytest.mark.parametrize("earlier", [0, 1, 7])
@pytest.mark.parametrize(
    ("hours", "arrived"), [([], False), (range(6), False), (range(22), False), (ALL_DAY, True)], ids=str
)
def test_a_write_after_midnight_completes_a_flat_log_only_if_it_has_the_whole_day(
    tmp_path, pattern, earlier, hours, arrived
):
    spelling = {"pattern": "%d/%m/%Y %H:%M"} if pattern else {}
    put(tmp_path / "a.csv", 24.1, [*range(-24 * earlier, 0), *hours], **spelling)
    put(tmp_path / "b.csv", 24.2, [24], rows_an_hour=1, **spelling)
    assert Source(Logs(path=str(tmp_path), time="at", time_format=pattern)).has_arrived(DAY, at(25)) is arrived


def test_a_flat_log_that_is_never_quiet_is_complete_once_it_has_passed_the_day(tmp_path):
    put(tmp_path / "log.csv", 25, range(-24, 25))
    assert Source(Logs(path=str(tmp_path), time="at")).has_arrived(DAY, at(25))


def test_a_flat_log_waits_for_an_export_that_is_under_way(tmp_path):
    put(tmp_path / "part-0.csv", 24.99, ALL_DAY)
    assert "still being written" in Source(Logs(path=str(tmp_path), time="at")).shortfall(DAY, at(25))


def test_a_flat_log_with_an_outage_is_complete_once_it_has_gone_on_for_hours(tmp_path):
    put(tmp_path / "log.csv", 28, [*range(-24, 10), *range(24, 28)])
    assert Source(Logs(path=str(tmp_path), time="at")).has_arrived(DAY, at(28))


@pytest.mark.parametrize(("last", "arrived"), [(12, False), (24, True), (25, True)])
def test_a_large_flat_log_is_judged_by_its_newest_rows(tmp_path, monkeypatch, last, arrived):
    monkeypatch.setattr("freshrank.logs.row_times.READ_BYTES", 1000)
    for hour in range(-24, last):
        put(tmp_path / f"{hour + 100:03}.csv", 24.5, [hour])
    assert Source(Logs(path=str(tmp_path), time="at")).has_arrived(DAY, at(25)) is arrived


@pytest.mark.parametrize("time", ["at", None])
@pytest.mark.parametrize("layout", [LAYOUTS["{day}"], "{at:%Y-%m-%d}/{at:%H}.csv"])
def test_a_shop_that_closes_at_night_is_not_waited_for(tmp_path, layout, time):
    put_hours(tmp_path, [hour for hour in range(-72, 24) if 9 <= hour % 24 < 18], layout)
    assert Source(Logs(path=f"{tmp_path}/{{day}}", time=time)).has_arrived(DAY, at(25))
    assert Source(Logs(path=str(tmp_path), time="at")).has_arrived(DAY, at(25))


@pytest.mark.parametrize("rows_a_day", [10, 50, 200, 1000])
def test_hours_that_are_empty_by_chance_hold_up_no_day(tmp_path, rows_a_day):
    for seed in range(25):
        rng = np.random.default_rng(seed)
        days = rng.integers(2, 9)
        put(tmp_path / "log.csv", 24.5, np.sort(rng.uniform(24 - 24 * days, 24, rows_a_day * days)), rows_an_hour=1)
        assert Source(Logs(path=str(tmp_path), time="at")).shortfall(DAY, at(25)) is None


def with_clicks(folder, path):
    put(folder / f"shown/{DAY}/part.csv", 24.1, ALL_DAY)
    query = {"sql": "SELECT 1", "time": "at", "tables": {"clicks": {"path": f"{folder}/clicks{path}"}}}
    return Logs(path=f"{folder}/shown/{{day}}", label_delay="1h", **query)


@pytest.mark.parametrize("path", ["/{day}", "/{day}/hour={hour}"])
@pytest.mark.parametrize(
    ("hours", "arrived"), [(range(25), True), ([24], False), ([*range(13), *range(14, 25)], False)]
)
def test_a_day_waits_for_every_hour_of_its_clicks(tmp_path, path, hours, arrived):
    put_hours(tmp_path / "clicks", hours)
    assert Source(with_clicks(tmp_path, path)).has_arrived(DAY, at(25.5)) is arrived


@pytest.mark.parametrize("path", ["/{day}", "/{day}/hour={hour}"])
def test_an_hour_without_clicks_is_not_waited_for_for_ever(tmp_path, path):
    put_hours(tmp_path / "clicks", [*range(3), *range(4, 24), 25])
    assert Source(with_clicks(tmp_path, path)).has_arrived(DAY, at(28.5))


@pytest.mark.parametrize(("written", "arrived"), [(-100, True), (15, False), (24.5, False), (25.2, True)])
def test_a_day_waits_for_a_flat_log_of_clicks_but_not_for_a_table_that_never_changes(tmp_path, written, arrived):
    put(tmp_path / "clicks.csv", written)
    assert Source(with_clicks(tmp_path, ".csv")).has_arrived(DAY, at(25.5)) is arrived


@pytest.mark.parametrize(
    ("hours", "now", "refused"), [(ALL_DAY, 24.11, False), (range(9), 25, True), ([0], 999, False)]
)
def test_by_hand_a_fresh_copy_and_the_end_of_an_old_data_set_are_taken_as_they_are(tmp_path, hours, now, refused):
    put(tmp_path / "log.csv", 24.1, [*range(-24, 0), *hours])
    assert bool(Source(Logs(path=str(tmp_path), time="at")).shortfall(DAY, at(now), by_hand=True)) is refused


def test_run_refuses_part_of_a_day(tmp_path):
    put_hours(tmp_path / "logs", [0], marked=True)
    logs = {"path": "logs/{day}", "time": "at"}
    spec = make_spec(logs=logs, labels={"click": "user = 'ann'"}, features={"numeric": ["at"]})
    (file := tmp_path / "shop.yaml").write_text(spec.model_dump_json(exclude_defaults=True))
    said = Terminal(tmp_path)("run", file, "--day", DAY, expect=2).stderr
    assert f"lacks rows of {DAY} between 01:00 and 00:00" in said


def put_days(folder, hours_of, rows_an_hour=lambda back: 30):
    """One export for each of the last eight days, with the hours that `hours_of` gives for how far back it is."""
    for back in range(8):
        hours = [hour - 24 * back for hour in hours_of(back)]
        put(folder / f"{at(-24 * back):%Y-%m-%d}/part.csv", 24.2 - 24 * back, hours, rows_an_hour(back))
    return Logs(path=f"{folder}/{{day}}", time="at")


def test_a_shop_that_closes_early_once_a_week_is_not_waited_for(tmp_path):
    assert Source(put_days(tmp_path, lambda back: range(8, 20 if back % 7 else 16))).has_arrived(DAY, at(25))


def test_a_day_that_is_quiet_throughout_is_not_waited_for(tmp_path):
    assert Source(put_days(tmp_path, lambda _: ALL_DAY, lambda back: 60 if back else 4)).has_arrived(DAY, at(25))


def test_a_first_day_whose_times_are_dates_is_not_waited_for(tmp_path):
    put(tmp_path / DAY / "part.csv", 24.2, ALL_DAY, pattern="%Y-%m-%d")
    assert Source(Logs(path=f"{tmp_path}/{{day}}", time="at")).has_arrived(DAY, at(25))


def test_the_hour_that_the_clocks_skip_is_not_waited_for(tmp_path):
    logs = put_days(tmp_path, lambda back: [hour for hour in ALL_DAY if back != 2 or hour != 2])
    assert Source(logs.model_copy(update={"timezone": "America/New_York"})).has_arrived("2026-03-08", at(-19))


@pytest.mark.parametrize(("last", "arrived"), [(18, True), (12, False)])
def test_a_day_of_which_no_week_can_be_read_is_still_judged_by_its_rows(tmp_path, monkeypatch, last, arrived):
    monkeypatch.setattr("freshrank.logs.row_times.READ_BYTES", 20_000)
    assert Source(put_days(tmp_path, lambda back: range(8, 18 if back else last))).has_arrived(DAY, at(25)) is arrived
