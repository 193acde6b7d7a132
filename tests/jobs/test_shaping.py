"""Logs as ranking teams keep them, with the specs that are shipped for them."""

import gzip
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from freshrank.errors import InputError
from freshrank.periods import shifted
from freshrank.settings import shipped
from freshrank.spec.loading import load_spec
from tests.builders import DAY
from tests.jobs.extracting import NOON, SIMPLE, numbered, rows_of, run, write
from tests.stock_reader import key_of

pytestmark = pytest.mark.usefixtures("spark")
MIDNIGHT = NOON + timedelta(hours=12)


def run_shipped(settings, name, day=DAY):
    spec = load_spec(shipped("include/pipelines") / f"{name}.yaml")
    return run(settings, day, **spec.model_dump(exclude_defaults=True, exclude={"name"}))


def test_clicks_count_once_up_to_an_hour_late_and_across_midnight_and_bots_are_filtered(
    settings, tmp_path, monkeypatch
):
    # Minutes before midnight that it was shown, and minutes after that of each click.
    story = {
        "never": (600, []),
        "at once": (600, [0]),
        "twice": (300, [1, 1, 20]),
        "too late": (300, [61]),
        "after midnight": (10, [59]),
        "too late after midnight": (10, [61]),
        "bot": (100, [1]),
        "tomorrow's": (-5, [1]),
    }
    shown, clicks = [], []
    for name, (before, delays) in story.items():
        at, agent = MIDNIGHT - timedelta(minutes=before), {"bot": "Googlebot/2.1", "never": None}.get(name, "Firefox")
        shown.append({"impression_id": name, "user_id": 1, "item_id": name, "shown_at": at, "user_agent": agent})
        clicks += [{"impression_id": name, "clicked_at": at + timedelta(minutes=delay)} for delay in delays]
    write(tmp_path / f"impressions/dt={DAY}/a.parquet", shown)
    for day in (DAY, shifted(DAY, 1)):
        write(tmp_path / f"clicks/dt={day}/a.jsonl", [row for row in clicks if str(row["clicked_at"].date()) == day])
    monkeypatch.setenv("LOGS", str(tmp_path))

    (manifest,) = run_shipped(settings, "late_clicks")
    labels = {"never": 0, "at once": 1, "twice": 1, "too late": 0, "after midnight": 1, "too late after midnight": 0}
    found = sorted((row["singles"][1], *row["labels"]) for row in rows_of(settings, *manifest.slices))
    assert found == sorted((key_of("item_id", name), label) for name, label in labels.items())
    assert (manifest.read_rows, manifest.filtered, manifest.rejected) == (7, 1, {})

    write(
        tmp_path / f"clicks/dt={shifted(DAY, 1)}/b.jsonl",
        [{"impression_id": "never", "clicked_at": shown[0]["shown_at"]}],
    )
    assert run_shipped(settings, "late_clicks")[0].revision != manifest.revision


def test_a_query_reads_a_catalogs_table_for_each_day_between_its_bounds(settings, spark):
    rows = [(f"u{n}", n, n % 2, MIDNIGHT - timedelta(hours=n + 1)) for n in range(100)]
    spark.createDataFrame(rows, "user string, n int, clicked int, at timestamp").createOrReplaceGlobalTempView("feed")
    query = "SELECT * FROM global_temp.feed WHERE at >= :start AND at < :end; "
    manifests = run(
        settings, logs={"sql": query, "time": "at", "timezone": "Etc/GMT-2"}, train={"history": "2d"}, **SIMPLE
    )
    found = [sorted(row["numbers"][0] for row in rows_of(settings, *manifest.slices)) for manifest in manifests]
    assert found == [list(range(26, 50)), list(range(2, 26))]


def test_derived_columns_build_on_each_other_and_on_joins_and_may_be_filtered_by(settings, tmp_path):
    write(tmp_path / f"{DAY}.csv", numbered(7))
    joins = [{"path": write(tmp_path / "t.csv", [{"user": f"u{n}", "rate": n / 2} for n in range(7)]), "key": "user"}]
    derive = {"cost": "n * rate", "user": "concat(upper(user), if(cost > 10, '!', ''))"}
    logs = {"path": f"{tmp_path}/{{day}}.csv", "joins": joins, "derive": derive, "where": "cost > 5"}
    (manifest,) = run(settings, logs=logs, features={"categorical": ["user"], "numeric": ["cost"]})
    found = sorted((*row["numbers"], *row["singles"]) for row in rows_of(settings, *manifest.slices))
    assert found == [(8, key_of("user", "U4")), (12.5, key_of("user", "U5!")), (18, key_of("user", "U6!"))]
    assert (manifest.read_rows, manifest.filtered) == (7, 4)


@pytest.mark.parametrize("extension", ["jsonl", "csv"])
def test_a_list_of_items_shown_becomes_a_row_for_each(settings, tmp_path, extension):
    lists = [(["a", "b", "007"], ["007", "a"]), (["b"], []), (["a"], ["z"]), ([], [])]
    write(tmp_path / f"{DAY}.{extension}", [{"n": n, "seen": a, "taps": b} for n, (a, b) in enumerate(lists)])
    logs = {"path": f"{tmp_path}/{{day}}.{extension}", "expand": {"shown": "seen", "clicked": "taps"}}
    (manifest,) = run(settings, logs=logs, features={"categorical": ["item"], "numeric": ["n", "position"]})
    found = sorted((*row["numbers"], *row["singles"], *row["labels"]) for row in rows_of(settings, *manifest.slices))
    expected = [(0, 1, "a", 1), (0, 2, "b", 0), (0, 3, "007", 1), (1, 1, "b", 0)]
    assert found == [(n, position, key_of("item", item), label) for n, position, item, label in expected]
    assert manifest.rejected == {"taps has an item that was not shown": 1, "seen is empty": 1}


def test_a_lone_file_with_no_times_is_the_day_that_is_asked_for(settings, tmp_path):
    manifests = run(settings, "2020-02-02", logs={"path": write(tmp_path / "train.txt", numbered(9))}, **SIMPLE)
    assert [(manifest.day, manifest.kept) for manifest in manifests] == [("2020-02-02", 9)]


def test_a_day_whose_labels_may_still_come_is_not_extracted(settings, tmp_path):
    today = datetime.now(UTC).date().isoformat()
    with pytest.raises(InputError, match=f"Labels for {today} may come until {shifted(today, 1)} 01:00"):
        run(settings, today, logs={"path": write(tmp_path / "a.csv", numbered(1)), "label_delay": "1h"}, **SIMPLE)


def test_the_criteo_spec_reads_that_layout(settings, tmp_path, monkeypatch):
    line = ["1", "", "-1", *map(str, range(11)), "68fd1e64", "", "00000e10", *["12345678"] * 23]
    for day in (shifted(DAY, -1), DAY):
        (tmp_path / f"{day}.gz").write_bytes(gzip.compress(("\t".join(line) + "\n").encode() * 5))
    monkeypatch.setenv("CRITEO", str(tmp_path))
    manifests = run_shipped(settings, "criteo")
    row = rows_of(settings, *manifests[1].slices)[0]
    assert ([manifest.kept for manifest in manifests], row["labels"]) == ([5, 5], [1])
    np.testing.assert_equal(row["numbers"], [np.nan, -1, *range(11)])
    assert row["singles"] == [key_of(f"C{at + 1}", value) for at, value in enumerate(line[14:])]


def test_the_avazu_spec_reads_that_layout(settings, tmp_path, monkeypatch):
    hashed = [f"{a}_{b}" for a in ("site", "app") for b in ("id", "domain", "category")]
    hashed += ["device_id", "device_ip", "device_model"]
    counted = ["device_type", "device_conn_type", *(f"C{n}" for n in range(14, 22))]
    rest = {"C1": 1005, "banner_pos": 0} | dict.fromkeys(hashed, "1fbe01fe") | dict.fromkeys(counted, -1)
    hours = [14102100, 14102123, 14102209, 14102300]
    write(tmp_path / "train", [{"id": 2**64 - 1 - n, "click": n % 2, "hour": at} | rest for n, at in enumerate(hours)])
    monkeypatch.setenv("AVAZU", str(tmp_path))
    manifests = run_shipped(settings, "avazu", "2014-10-22")
    assert [(manifest.day, manifest.kept) for manifest in manifests] == [("2014-10-21", 2), ("2014-10-22", 1)]
    (row,) = rows_of(settings, *manifests[1].slices)
    assert row["singles"][:3] == [key_of("hour_of_day", "09"), key_of("banner_pos", "0"), key_of("site_id", "1fbe01fe")]
