"""A click that a query cannot read is counted, and stops the day if such clicks would bias the label."""

import re
from datetime import timedelta

import pytest

from freshrank.errors import InputError
from freshrank.periods import shifted
from freshrank.settings import shipped
from freshrank.spec.loading import load_spec
from tests.builders import DAY, make_spec
from tests.jobs.extracting import NOON, previewed, write
from tests.jobs.impressions import refusal

pytestmark = pytest.mark.usefixtures("spark")
SHIPPED = load_spec(shipped("include/pipelines") / "late_clicks.yaml").logs.sql
JOINED = """SELECT i.*, c.impression_id IS NOT NULL AS clicked
    FROM logs i LEFT JOIN clicks c ON i.impression_id = c.impression_id AND """
QUERIES = {
    "shipped": SHIPPED,
    "no cast": JOINED + "c.clicked_at <= i.shown_at + INTERVAL 1 HOUR",
    "a pattern": JOINED + "to_timestamp(substr(c.clicked_at, 1, 19), 'yyyy-MM-dd HH:mm:ss') >= i.shown_at",
    "renamed": """
        WITH firsts AS (SELECT impression_id, min(clicked_at) AS t FROM clicks GROUP BY impression_id)
        SELECT i.*, coalesce(CAST(t AS TIMESTAMP) >= shown_at, false) AS clicked
        FROM logs i LEFT JOIN firsts USING (impression_id)""",
}


def sections(folder, query, spoilt, count=400):
    """A fourth of the impressions are clicked. `spoilt` maps some of those to what is logged as the click's time."""
    shown = [{"impression_id": n, "user": f"u{n % 7}", "shown_at": NOON + timedelta(seconds=n)} for n in range(count)]
    clicks = [{"impression_id": n, "clicked_at": spoilt.get(n, str(shown[n]["shown_at"]))} for n in range(0, count, 4)]
    write(folder / f"shown/{DAY}/a.csv", shown)
    write(folder / f"clicks/{DAY}/a.csv", clicks)
    write(folder / f"clicks/{shifted(DAY, 1)}/a.csv", [{"impression_id": -1, "clicked_at": "tomorrow's"}])
    tables = {"clicks": {"path": f"{folder}/clicks/{{day}}"}}
    logs = {"path": f"{folder}/shown/{{day}}", "tables": tables, "label_delay": "1h", "time": "shown_at", "sql": query}
    return {"logs": logs, "features": {"categorical": ["user"]}}


@pytest.mark.parametrize(
    ("query", "logged"), [*((query, "10/03/2026 12:00") for query in QUERIES), ("shipped", "")], ids=str
)
@pytest.mark.slow
def test_clicks_with_unreadable_times_stop_the_day(settings, tmp_path, query, logged):
    content = sections(tmp_path, QUERIES[query], dict.fromkeys(range(0, 80, 4), logged))
    assert re.search(
        r"true in 100% of the 2\d rows .* clicks.clicked_at is not a time", refusal(settings, make_spec(**content))
    )


def test_malformed_lines_of_clicks_stop_the_day(settings, tmp_path):
    content = sections(tmp_path, SHIPPED, {})
    with (tmp_path / f"clicks/{DAY}/a.csv").open("a") as file:
        file.write("1,cut,short\n" * 20)
    assert re.search(r"true in 100% of the 20 rows .* the line is malformed", refusal(settings, make_spec(**content)))


def test_a_few_unreadable_clicks_are_counted_and_stop_nothing(settings, tmp_path):
    content = sections(tmp_path, SHIPPED, dict.fromkeys(range(0, 48, 4), "?"), count=12_000)
    assert previewed(**content)[1] == {"clicks.clicked_at is not a time": 12}
    assert not refusal(settings, make_spec(**content))


def test_a_query_may_say_what_an_unreadable_time_means(tmp_path):
    query = JOINED + "coalesce(timestamp(c.clicked_at), i.shown_at) <= i.shown_at + INTERVAL 1 HOUR"
    found, rejected = previewed(**sections(tmp_path, query, dict.fromkeys(range(0, 80, 4), "?")))
    assert sum(row["click"] for row in found) == 100
    assert rejected == {}


def test_unreadable_times_that_give_no_label_are_missing_values(tmp_path):
    query = JOINED.replace("i.*,", "i.*, hour(timestamp(c.clicked_at)) AS unused,") + "true"
    assert previewed(**sections(tmp_path, query, dict.fromkeys(range(0, 80, 4), "?")))[1] == {}


def test_impressions_that_the_query_drops_for_an_unreadable_time_are_counted(settings, tmp_path):
    content = sections(tmp_path, SHIPPED, {})
    write(tmp_path / f"shown/{DAY}/b.csv", [{"impression_id": 999, "user": "u1", "shown_at": "?"}] * 15)
    assert previewed(**content)[1] == {"shown_at is not a time": 15}
    assert not refusal(settings, make_spec(**content))


def test_a_day_of_a_flat_log_bears_only_its_share_of_the_rows_without_a_time(tmp_path):
    times = [NOON - timedelta(days=n % 10) for n in range(1000)] + [None] * 50
    log = write(
        tmp_path / "log.parquet", [{"user": "u", "clicked": n % 3 == 0, "at": at} for n, at in enumerate(times)]
    )
    logs = {"path": log, "time": "at", "sql": "SELECT * FROM logs WHERE at >= :start AND at < :end"}
    assert previewed(logs=logs, features={"categorical": ["user"]})[1] == {"at is not a time": 5}


def test_clicks_in_the_log_of_impressions_stop_the_day_too(settings, tmp_path):
    rows = [{"key": n, "user": f"u{n % 7}", "kind": "view", "at": NOON + timedelta(seconds=n)} for n in range(400)]
    rows += [row | {"kind": "click", "at": row["at"] if row["key"] > 80 else "?"} for row in rows[::4]]
    write(tmp_path / f"{DAY}.csv", rows)
    query = """SELECT key, first(user) AS user, min(at) AS at, bool_or(kind = 'click') AS clicked
        FROM logs WHERE at >= :start GROUP BY key"""
    logs = {"path": f"{tmp_path}/{{day}}.csv", "time": "at", "sql": query}
    assert "at is not a time" in refusal(settings, make_spec(logs=logs, features={"categorical": ["user"]}))


def test_unreadable_clicks_stop_a_day_of_requests(tmp_path):
    query = """SELECT i.*, array('a', 'b') AS items, if(timestamp(c.clicked_at) >= i.shown_at, 'a', '') AS taps
        FROM logs i LEFT JOIN clicks c ON c.impression_id = i.impression_id"""
    content = sections(tmp_path, query, dict.fromkeys(range(0, 80, 4), "?"))
    content["logs"]["expand"] = {"shown": "items", "clicked": "taps"}
    with pytest.raises(InputError, match=r"would lose clicks, because clicks\.clicked_at is not a time in 20 rows"):
        previewed(**content)
