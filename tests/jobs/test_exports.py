"""Logs as companies export them go through `init`, `check`, the wait and extraction with all their rows."""

import json
import os
from datetime import UTC, datetime, timedelta
from unittest import mock
from zoneinfo import ZoneInfo

import pyarrow as pa
import pytest
from deltalake import write_deltalake

from freshrank.errors import InputError
from freshrank.logs import lister
from freshrank.logs.input_files import InputFiles
from freshrank.logs.source import Source
from freshrank.periods import shifted
from freshrank.spec.logs import Logs
from freshrank_jobs.cli.check import check_spec
from freshrank_jobs.context import Context
from freshrank_jobs.stages.extract import extract
from tests.builders import DAY, make_spec, manifests_of
from tests.jobs.extracting import SIMPLE, previewed, run, write
from tests.jobs.test_onboarding import init
from tests.tables import Delta, Iceberg, rows

DAYS, ROWS = [shifted(DAY, -1), DAY], 720


def events(day, zone="UTC"):
    start = datetime.fromisoformat(day).replace(tzinfo=ZoneInfo(zone))
    times = (start + timedelta(minutes=2 * n + 1) for n in range(ROWS))
    return [
        (time, {"at": time.astimezone(UTC), "user": f"u{n % 7}", "n": n % 50, "clicked": int(n % 3 == 0)})
        for n, time in enumerate(times)
    ]


def export(folder, layout, zone="UTC", days=DAYS):
    """Name each row's file by its local time. A file is written ten minutes after its last row."""
    files = {}
    for time, row in (event for day in days for event in events(day, zone)):
        files.setdefault(folder / time.strftime(layout), []).append(row)
    for file, logged in files.items():
        write(file, logged)
        os.utime(file, (0, logged[-1]["at"].timestamp() + 600))


def extracted(settings, spec):
    context = Context(settings, spec, DAY)
    return {manifest.day: manifest.kept for manifest in manifests_of(context.workspace, extract(context))}


def checked(settings, spec, capsys):
    with mock.patch("freshrank_jobs.onboarding.services.checks_of_services", return_value={}):
        check_spec(settings, spec, None)
    return " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("path", "layout"),
    [
        ("dt={day}", "dt=%Y%m%d/part.parquet"),
        ("dt={day}", "dt=%Y%m%d%H/part.parquet"),
        ("{day}", "%Y/%m/%d/%H/part.parquet"),
        ("{day}/*.parquet", "%Y_%m_%d/part.parquet"),
        ("events_{day}.csv", "events_%Y%m%d.csv"),
        ("events_{day}.csv", "events_%Y%m%d%H.csv"),
        ("events.{day}.*", "events.%Y.%m.%d.%H.jsonl"),
        ("year={year}/month={month}/day={day}", "year=%Y/month=%-m/day=%-d/hour=%-H/part.parquet"),
    ],
)
def test_a_day_is_found_however_it_is_spelt(settings, tmp_path, path, layout):
    export(tmp_path / "logs", layout)
    spec = make_spec(logs={"path": f"{tmp_path}/logs/{path}", "time": "at"}, **SIMPLE)
    assert extracted(settings, spec) == dict.fromkeys(DAYS, ROWS)
    drafted, text = init(settings, tmp_path, str(tmp_path / "logs"), "clicked")
    assert Source(drafted.logs).periods() == DAYS
    assert Source(drafted.logs).listing(DAY).files == Source(spec.logs).listing(DAY).files
    assert f"--day {DAY}\n" in text


@pytest.mark.parametrize("time", ["at", None])
@pytest.mark.parametrize(
    "layout", ["%Y%m%d%H/part.csv", "%Y-%m-%d-%H/part.csv", "%Y/%m/%d/%H/part.csv", "%Y%m%d/hour=%H/part.csv"]
)
def test_a_day_in_any_spelling_waits_for_its_last_hour(tmp_path, layout, time):
    export(tmp_path, layout, days=[shifted(DAY, -2), *DAYS])
    logs, end = Logs(path=f"{tmp_path}/{{day}}", time=time), datetime.fromisoformat(f"{shifted(DAY, 1)}T01:00Z")
    assert Source(logs).shortfall(DAY, end) is None
    (tmp_path / (end - timedelta(hours=2)).strftime(layout)).unlink()
    assert "between 23:00 and 00:00" in Source(logs).shortfall(DAY, end)


def test_hours_are_found_in_digits(tmp_path):
    export(tmp_path, "dt=%Y%m%d%H/part.csv", days=[DAY])
    assert Source(Logs(path=f"{tmp_path}/dt={{day}}{{hour}}")).periods() == [f"{DAY}T{hour:02}" for hour in range(24)]


def test_a_change_of_spelling_loses_no_day(tmp_path):
    export(tmp_path, "dt=%Y-%m-%d/part.csv", days=DAYS[:1])
    export(tmp_path, "dt=%Y%m%d/part.csv", days=DAYS[1:])
    assert Source(Logs(path=f"{tmp_path}/dt={{day}}")).periods() == DAYS


def test_the_date_of_an_export_beside_that_of_its_rows_is_no_day(tmp_path):
    export(tmp_path, "run20260401_%Y-%m-%d.csv")
    assert Source(Logs(path=f"{tmp_path}/*{{day}}*")).periods() == DAYS


def test_init_does_not_take_the_date_of_a_dump_for_that_of_its_rows(settings, tmp_path):
    export(tmp_path / "logs", "dump_20260312.csv")
    assert init(settings, tmp_path, str(tmp_path / "logs"), "clicked")[0].logs.path == str(tmp_path / "logs")


@pytest.mark.parametrize(
    "value", [lambda at: int(f"{at:%Y%m%d}"), lambda at: f"{at:%Y/%m/%d}", lambda at: f"{at:%Y%m%d%H}"]
)
def test_a_tables_partitions_may_spell_the_day_in_any_way(settings, tmp_path, value):
    logged = [row | {"ds": value(time)} for day in DAYS for time, row in events(day)]
    write_deltalake(tmp_path / "table", pa.Table.from_pylist(logged), partition_by="ds")
    spec, _ = init(settings, tmp_path, str(tmp_path / "table"), "clicked")
    assert spec.logs.path == f"{tmp_path}/table/ds={{day}}"
    assert extracted(settings, spec) == dict.fromkeys(DAYS, ROWS)


ZONES = ["America/New_York", "America/Los_Angeles", "Europe/Paris", "Asia/Kolkata", "Asia/Tokyo"]


@pytest.mark.parametrize("zone", ["UTC", *ZONES])
@pytest.mark.parametrize("layout", ["dt=%Y-%m-%d/part.parquet", "dt=%Y-%m-%d/hour=%H/part.csv", "%Y/%m/%d/%H/a.jsonl"])
def test_init_finds_the_zone_that_cuts_the_folders(settings, tmp_path, zone, layout):
    export(tmp_path / "logs", layout, zone)
    assert init(settings, tmp_path, str(tmp_path / "logs"), "clicked")[0].logs.timezone == zone


def test_init_names_no_zone_that_would_change_what_the_times_mean(settings, tmp_path):
    for day in DAYS:
        logged = [row | {"at": row["at"].replace(tzinfo=None)} for _, row in events(day, "America/New_York")]
        write(tmp_path / f"logs/{day}/part.parquet", logged)
    assert init(settings, tmp_path, str(tmp_path / "logs"), "clicked")[0].logs.timezone == "UTC"


@pytest.mark.parametrize("zone", ZONES)
@pytest.mark.parametrize("days", [DAYS, [DAY]], ids=len)
@pytest.mark.parametrize("read_bytes", [1 << 20, 1000])
def test_a_folder_cut_in_another_zone_is_complete_when_its_own_day_is(tmp_path, monkeypatch, zone, days, read_bytes):
    monkeypatch.setattr("freshrank.logs.row_times.READ_BYTES", read_bytes)
    export(tmp_path, "%Y-%m-%d/part-%H.csv", zone, days)
    logs, end = Logs(path=f"{tmp_path}/{{day}}", time="at"), datetime.fromisoformat(f"{shifted(DAY, 1)}T01:00")
    now = max(end.replace(tzinfo=UTC), end.replace(tzinfo=ZoneInfo(zone)))
    assert Source(logs).shortfall(DAY, now) is None
    assert Source(logs).shortfall(DAY, now, by_hand=True) is None
    for hour in range(21, 24):
        (tmp_path / f"{DAY}/part-{hour}.csv").unlink()
    assert "logs.timezone" in Source(logs).shortfall(DAY, now)


def test_a_marker_from_before_the_folders_own_midnight_completes_nothing(tmp_path):
    export(tmp_path, "%Y-%m-%d/part-%H.csv", "America/Los_Angeles")
    for hour in range(18, 24):
        (tmp_path / f"{DAY}/part-{hour}.csv").unlink()
    now = datetime.fromisoformat(f"{shifted(DAY, 1)}T01:30Z")
    (marker := tmp_path / f"{DAY}/_SUCCESS").touch()
    os.utime(marker, (0, now.timestamp()))
    assert not Source(Logs(path=f"{tmp_path}/{{day}}", time="at")).has_arrived(DAY, now)


@pytest.mark.parametrize("zone", ["America/Los_Angeles", "Asia/Tokyo"])
def test_without_its_zone_a_spec_keeps_every_row_and_check_names_the_key(settings, tmp_path, capsys, zone):
    export(tmp_path / "logs", "%Y-%m-%d/part.parquet", zone)
    logs = {"path": f"{tmp_path}/logs/{{day}}", "time": "at"}
    assert extracted(settings, make_spec(logs=logs, **SIMPLE)) == dict.fromkeys(DAYS, ROWS)
    assert "logs.timezone" in checked(settings, make_spec(logs=logs, **SIMPLE), capsys)
    assert "Warning" not in checked(settings, make_spec(logs=logs | {"timezone": zone}, **SIMPLE), capsys)


def test_a_query_that_would_drop_the_hours_beyond_midnight_is_refused(tmp_path):
    export(tmp_path, "%Y-%m-%d/part.parquet", "America/New_York")
    logs = {"path": f"{tmp_path}/{{day}}", "time": "at", "sql": "SELECT * FROM logs WHERE at >= :start AND at < :end"}
    with pytest.raises(InputError, match=r"would lose rows.*4 h after.*logs\.timezone"):
        InputFiles.find(make_spec(logs=logs, **SIMPLE), DAY)
    assert list(InputFiles.find(make_spec(logs=logs | {"timezone": "America/New_York"}, **SIMPLE), DAY).logs) == DAYS


@pytest.mark.parametrize("below", ["", "/*"])
def test_files_beside_the_data_are_not_read_and_doubtful_ones_are_named(settings, tmp_path, capsys, below):
    export(tmp_path / "logs", "%Y-%m-%d/q1.csv")
    beside = {
        "q1.csv.metadata": "\n\x1b\xff",
        "q1-manifest.csv": "s3://results/q1.csv\n",
        "manifest": json.dumps({"entries": [{"url": "s3://results/q1.csv"}]}),
        "schema.json": '[{"name": "at"}]',
        "README.md": "# Clicks",
        "q2.csv.tmp": "at,user,n,clicked\n",
    }
    for name, content in beside.items():
        (file := tmp_path / f"logs/{DAY}/{name}").write_text(content)
        os.utime(file, (0, 0))
    spec = make_spec(logs={"path": f"{tmp_path}/logs/{{day}}{below}", "time": "at"}, **SIMPLE)
    assert extracted(settings, spec) == dict.fromkeys(DAYS, ROWS)
    assert "q2.csv.tmp" in checked(settings, spec, capsys).replace(" ", "")
    assert init(settings, tmp_path, str(tmp_path / "logs"), "clicked")[0].logs.path == f"{tmp_path}/logs/{{day}}"


@pytest.mark.parametrize("kind", [Delta, Iceberg])
def test_a_run_lists_a_table_once_and_reads_one_version_of_it(settings, tmp_path, monkeypatch, kind):
    table, opened = kind(tmp_path, partitioned=True), []
    for day in DAYS:
        table.append(rows(day, range(30)))

    def table_at(root, original=lister.table_at):
        if listing := original(root):
            opened.append(root)
            table.append(rows(DAYS[0], [99]))
        return listing

    monkeypatch.setattr(lister, "table_at", table_at)
    spec = make_spec(logs={"path": table.path + "/dt={day}", "time": "at"}, **SIMPLE)
    assert extracted(settings, spec) == dict.fromkeys(DAYS, 30)
    assert len(opened) == 1


def test_extraction_lists_no_folder_twice(settings, tmp_path, monkeypatch):
    export(tmp_path / "logs", "%Y-%m-%d/part.parquet")
    for day in DAYS:
        write(tmp_path / f"logs/users/{day}/part.parquet", [{"user": f"u{n}", "plan": n % 2} for n in range(7)])
    monkeypatch.setattr(os, "scandir", scandir := mock.Mock(wraps=os.scandir))
    joins = [{"path": f"{tmp_path}/logs/users/{{day}}", "key": "user"}]
    run(
        settings,
        logs={"path": f"{tmp_path}/logs/{{day}}", "time": "at", "joins": joins},
        features={"numeric": ["plan"]},
    )
    listed = [folder for call in scandir.call_args_list if (folder := str(call.args[0])).startswith(f"{tmp_path}/logs")]
    assert len(listed) == len(set(listed)) == 6


def test_each_day_may_have_a_table_of_its_own(tmp_path):
    for numbers in (range(5), range(3)):
        write_deltalake(tmp_path / DAY, rows(DAY, numbers), mode="overwrite")
    assert len(previewed(logs={"path": f"{tmp_path}/{{day}}"}, **SIMPLE)[0]) == 3


def test_check_describes_a_text_feature(settings, tmp_path, capsys):
    path = write(tmp_path / "log.csv", [row | {"title": f"Red shoes {row['n']}"} for _, row in events(DAY)])
    assert "title text 0.0%" in checked(settings, make_spec(logs={"path": path}, features={"text": ["title"]}), capsys)
