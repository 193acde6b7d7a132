import os
from datetime import UTC, datetime, timedelta
from unittest import mock

import pytest

from freshrank.errors import InputError
from freshrank.logs.input_files import history_days
from freshrank.logs.source import Source, list_files
from freshrank.periods import shifted
from freshrank.spec.logs import Logs
from freshrank.storage.documents import digest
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


@pytest.mark.parametrize(
    ("name", "is_named"),
    [
        *((name, False) for name in ("_SUCCESS", "SUCCESS", ".part-0.csv.crc", "part-0.csv.md5", "part-0.csv.done")),
        *((name, False) for name in ("part-0.csv.metadata", "eu_$folder$", "README.md", "schema.avsc", "_metadata")),
        *(
            (name, True)
            for name in (
                "manifest",
                "0000_manifest",
                "manifest.json",
                "schema.json",
                "README",
                "notes.txt",
                "files.json",
            )
        ),
        *((name, True) for name in ("part-1.csv.tmp", "part-1.inprogress", "part-1.csv._COPYING_", "part-1.csv.part")),
        *((name, True) for name in ("_part-1.csv", ".staging/part-1.csv", "_temporary/0/part-1.csv")),
    ],
)
@pytest.mark.parametrize("pattern", ["", "/*"])
def test_a_file_beside_the_data_is_passed_over_and_is_named_if_it_might_hold_rows(tmp_path, name, is_named, pattern):
    for file in ("part-0.csv", name):
        put(tmp_path / file)
    listing = list_files(f"{tmp_path}{pattern}")
    assert listing.files == [tmp_path / "part-0.csv"]
    assert (name in listing.remark) is is_named


@pytest.mark.parametrize(
    "name",
    ["cargo-manifest.csv", "schema_v2.parquet", "readme_clicks.csv", "_region=eu/a.csv", "a.log", "a.txt", "0001.part"],
)
def test_data_with_a_suspect_name_is_read(tmp_path, name):
    for file in ("part-0.csv", name):
        put(tmp_path / file)
    assert tmp_path / name in list_files(str(tmp_path)).files


@pytest.mark.parametrize(("name", "path"), [("a.tmp", "*.tmp"), ("manifest.json", "manifest.json"), ("_a/b", "_a")])
def test_a_name_that_the_path_spells_out_is_data(tmp_path, name, path):
    put(tmp_path / name)
    assert list_files(f"{tmp_path}/{path}").files == [tmp_path / name]


def test_a_day_of_only_unfinished_files_is_refused_with_their_names(tmp_path):
    put(tmp_path / DAY / "part.csv.tmp")
    with pytest.raises(InputError, match=r"not read: .*part\.csv\.tmp"):
        Source(Logs(path=f"{tmp_path}/{{day}}")).require(DAY)


@pytest.mark.parametrize(("age", "marked", "arrived"), [(30, False, False), (30, True, True), (200, False, True)])
def test_a_day_waits_for_an_unfinished_file_until_that_is_abandoned(tmp_path, age, marked, arrived):
    put(tmp_path / DAY / "part-0", 30)
    put(tmp_path / DAY / "part-1.inprogress", age)
    if marked:
        put(tmp_path / DAY / "_SUCCESS", 10)
    assert Source(Logs(path=f"{tmp_path}/{{day}}")).has_arrived(DAY, NOW) is arrived


def test_a_link_is_followed_only_if_it_leads_out_of_the_folder(tmp_path):
    for name in ("logs/eu/part", "elsewhere/part"):
        put(tmp_path / name)
    for name, target in {"us": "elsewhere", "latest": "logs/eu", "up": "."}.items():
        (tmp_path / "logs" / name).symlink_to(tmp_path / target)
    assert list_files(str(tmp_path / "logs")).files == [tmp_path / "logs/eu/part", tmp_path / "logs/us/part"]


def test_a_label_delay_may_be_days():
    assert Source(Logs(path="logs", label_delay="3d")).labels_until(DAY) == datetime(2026, 3, 14, tzinfo=UTC)


def test_an_unchanged_file_keeps_the_fingerprint_that_releases_have_stored(tmp_path):
    put(file := tmp_path / "part")
    assert list_files(str(tmp_path)).fingerprint == digest([[str(file), 1, int(NOW.timestamp()) * 10**9]])


def test_a_folder_that_may_not_be_listed_is_named(tmp_path):
    with mock.patch("os.scandir", side_effect=PermissionError), pytest.raises(InputError, match="permission is denied"):
        list_files(str(tmp_path))


@pytest.mark.parametrize(("path", "names"), [("a[1].csv", ["a[1].csv"]), ("a[12].csv", ["a1.csv"])])
def test_brackets_are_a_pattern_unless_a_name_has_them(tmp_path, path, names):
    for name in ("a[1].csv", "a1.csv"):
        put(tmp_path / name)
    assert [file.name for file in list_files(f"{tmp_path}/{path}").files] == names


def test_data_with_a_suspect_name_is_read_beside_a_smaller_file_with_a_plain_one(tmp_path):
    put(tmp_path / "job.log")
    (file := tmp_path / "click_summary.csv").write_text("user,clicked\nann,1\n")
    assert file in list_files(str(tmp_path)).files
