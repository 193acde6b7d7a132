import os
from datetime import UTC, datetime, timedelta

import pytest

from freshrank.errors import InputError
from freshrank.logs.input_files import history_days
from freshrank.logs.source import Source, list_files
from freshrank.periods import shifted
from freshrank.spec.logs import Logs
from tests.builders import DAY, make_spec

NOW = datetime(2026, 3, 11, 1, tzinfo=UTC)


def put(path, minutes_ago=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("x")
    os.utime(path, (0, (NOW - timedelta(minutes=minutes_ago)).timestamp()))


@pytest.mark.parametrize(
    ("files", "arrived"),
    [
        ({}, False),
        ({"_SUCCESS": 60, ".part.crc": 60}, False),
        ({"part": 1}, False),
        ({"part": 1, "_SUCCESS": 0}, True),
        ({"part": 6}, True),
        ({"part": 60, "_temporary/part": 60}, False),
    ],
)
@pytest.mark.parametrize("pattern", ["", "/*"])
def test_a_days_folder_has_arrived_once_it_is_marked_or_quiet(tmp_path, files, arrived, pattern):
    put(tmp_path / "_SUCCESS")
    for name, age in files.items():
        put(tmp_path / DAY / name, age)
    assert Source(Logs(path=f"{tmp_path}/{{day}}{pattern}")).has_arrived(DAY, NOW) is arrived


@pytest.mark.parametrize(
    ("age", "zone", "arrived"), [(61, "UTC", False), (59, "UTC", True), (0, "America/Lima", False)]
)
def test_one_log_for_all_days_has_arrived_once_it_is_written_to_after_the_day(tmp_path, age, zone, arrived):
    put(tmp_path / "log.csv", age)
    assert Source(Logs(path=str(tmp_path / "log.csv"), time="at", timezone=zone)).has_arrived(DAY, NOW) is arrived


@pytest.mark.parametrize(
    ("delay", "age", "arrived"), [("30m", 29, True), ("30m", 31, False), ("30m", None, False), ("61m", 0, False)]
)
def test_a_day_waits_until_the_next_days_clicks_cover_the_delay(tmp_path, delay, age, arrived):
    put(tmp_path / f"shown/{DAY}", 60)
    put(tmp_path / f"clicks/{DAY}", 60)
    if age is not None:
        put(tmp_path / f"clicks/{shifted(DAY, 1)}", age)
    query = {"sql": "SELECT 1", "time": "at", "tables": {"clicks": {"path": f"{tmp_path}/clicks/{{day}}"}}}
    assert Source(Logs(path=f"{tmp_path}/shown/{{day}}", label_delay=delay, **query)).has_arrived(DAY, NOW) is arrived


@pytest.mark.parametrize("layout", ["dt={day}/part", "{day}.csv", "a [b]/{day}/log-{day}.csv"])
def test_a_missing_day_is_told_with_the_days_that_exist(tmp_path, layout):
    logs = Logs(path=f"{tmp_path}/{layout}")
    for day in ("2026-03-01", "2026-03-04", "2026-13-45"):
        put(tmp_path / layout.replace("{day}", day))
    assert Source(logs).periods() == ["2026-03-01", "2026-03-04"]
    with pytest.raises(InputError, match=r"no logs for 2026-03-10.*from 2026-03-01 to 2026-03-04"):
        Source(logs).require(DAY)


def test_hourly_logs_are_found_and_awaited_by_the_hour(tmp_path):
    logs = Logs(path=f"{tmp_path}/dt={{day}}/hr={{hour}}/*.csv")
    for hour in ("2026-03-10/hr=23", "2026-03-11/hr=00", "2026-03-11/hr=01", "2026-03-11/hr=77"):
        put(tmp_path / f"dt={hour}/part.csv", minutes_ago=30)
    found = Source(logs).periods()
    assert found == ["2026-03-10T23", "2026-03-11T00", "2026-03-11T01"]
    assert [Source(logs).has_arrived(hour, NOW) for hour in found] == [True, True, False]


@pytest.mark.parametrize(
    ("layout", "folders"),
    [
        ("year={year}/month={month}/day={day}", ["year=2025/month=12/day=31", "year=2026/month=01/day=01"]),
        ("year={year}/month={month}/day={day}", ["year=2025/month=12/day=31", "year=2026/month=1/day=1"]),
        ("{year}/{month}/{day}", ["2025/12/31", "2026/01/01"]),
        ("dt={year}{month}{day}", ["dt=20251231", "dt=20260101"]),
    ],
)
def test_a_path_may_spell_the_year_the_month_and_the_day_apart(tmp_path, layout, folders):
    logs = Logs(path=f"{tmp_path}/{layout}")
    for folder in folders:
        put(tmp_path / folder / "part")
    assert Source(logs).periods() == ["2025-12-31", "2026-01-01"]
    assert Source(logs).listing("2026-01-01").files == [tmp_path / folders[1] / "part"]


def test_a_glob_lists_only_what_it_matches(tmp_path):
    for name in ("a.csv", "b.csv", "notes.txt"):
        put(tmp_path / name)
    assert [file.name for file in list_files(f"{tmp_path}/*.csv").files] == ["a.csv", "b.csv"]


@pytest.mark.parametrize(
    ("history", "bytes_a_day", "days"),
    [(None, 1e6, 50), (None, 1e9, 4), (None, 1e12, 2), ("7d", 1, 7), ("all", 1e12, 50)],
)
def test_history_follows_the_volume_unless_it_is_set(history, bytes_a_day, days):
    sizes = {shifted(DAY, offset): bytes_a_day for offset in range(-49, 3)}
    chosen = history_days(make_spec(train={"history": history}), DAY, sizes)
    assert (len(chosen), chosen[-1]) == (days, DAY)
