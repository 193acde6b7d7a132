"""What `init` drafts for logs of requests, for outcomes, for ids of events and for folders by the calendar."""

import shutil
from datetime import UTC, datetime, timedelta

import numpy as np
import pandas as pd
import pytest

from freshrank.logs.source import Source
from freshrank_jobs.onboarding.preview import Preview
from tests.builders import DAY
from tests.jobs.extracting import NOON, write
from tests.jobs.test_onboarding import init

REQUESTS, SHOWN = 1500, 6


def candidates():
    """A row for each candidate. `article_id` is the page that the reader was on."""
    rng = np.random.default_rng(0)
    request, position = np.divmod(np.arange(REQUESTS * SHOWN), SHOWN)
    item = np.concatenate([rng.permutation(80)[:SHOWN] for _ in range(REQUESTS)]) + 9000
    clicked = rng.random(len(item)) < np.where(item % 4 == 0, 0.4, 0.05) / (1 + position / 3)
    user, has_click = rng.integers(0, 200, REQUESTS)[request], (np.bincount(request, clicked) > 0)[request]
    return pd.DataFrame(
        {
            "impression_id": rng.permutation(10**6)[:REQUESTS][request] + 2,
            "article_id": rng.integers(9000, 9080, REQUESTS)[request],
            "shown_at": [NOON + timedelta(seconds=20 * int(number)) for number in request],
            "reader_id": user,
            "is_subscriber": user % 3 == 0,
            "next_read_time": rng.gamma(2, 20, REQUESTS)[request],
            "x7": np.where(has_click, rng.random(REQUESTS)[request], np.nan),
            "story": item,
            "position": position,
            "clicked": clicked,
        }
    )


def as_requests(rows):
    lists = {
        "inview": rows.groupby("impression_id").story.agg(list),
        "taps": rows[rows.clicked].groupby("impression_id").story.agg(list),
    }
    requests = rows.drop(columns=["story", "position", "clicked"]).drop_duplicates("impression_id")
    return requests.join(pd.DataFrame(lists), on="impression_id")


def drafted(settings, folder, rows, label="clicked"):
    rows.to_parquet(log := folder / "log.parquet", index=False)
    return init(settings, folder, str(log), label)[0]


@pytest.mark.parametrize("as_lists", [True, False])
def test_a_draft_for_requests_is_about_the_candidates_within_each(settings, tmp_path, as_lists):
    rows, item = (as_requests(candidates()), "item") if as_lists else (candidates(), "story")
    spec = drafted(settings, tmp_path, rows, "taps" if as_lists else "clicked")
    assert spec.features.counters["item_stats"].by == [item]
    assert spec.features.sequences["recent_items"].of == item
    assert spec.group == "reader_id"
    assert spec.request == "impression_id"
    assert spec.gate.metric == "request_auc"
    assert spec.features.training_only == {"position": 1 if as_lists else 0}
    assert spec.features.columns == ["article_id", "reader_id", "is_subscriber", item, "position"]
    assert spec.logs.id == ("impression_id" if as_lists else None)
    assert Preview.of(spec, DAY, None).tally.kept == REQUESTS * SHOWN


def test_the_request_the_candidate_and_the_position_are_found_under_unusual_names(settings, tmp_path):
    rows = candidates().rename(columns={"impression_id": "batch_id", "story": "prop_id", "position": "k"})
    spec = drafted(settings, tmp_path, rows.sample(frac=1, random_state=0))
    assert spec.request == "batch_id"
    assert spec.features.counters["item_stats"].by == ["prop_id"]
    assert spec.features.training_only == {"k": 0}


def test_lists_without_an_id_are_told_apart_by_their_time(settings, tmp_path):
    spec = drafted(settings, tmp_path, as_requests(candidates()).drop(columns="impression_id"), "taps")
    assert spec.request == "shown_at"
    assert Preview.of(spec, DAY, None).tally.kept == REQUESTS * SHOWN


def test_outcomes_are_left_out_and_attributes_with_like_names_are_kept(settings, tmp_path):
    rows, rng = candidates()[["shown_at", "reader_id", "story", "clicked"]], np.random.default_rng(1)
    flags = {name: rng.random(len(rows)) < 0.02 for name in ("is_hate", "wasShared", "add_to_cart", "long_view")}
    outcomes = flags | {
        "watch_time_ms": rng.gamma(2, 900, len(rows)),
        "scroll_depth": rng.random(len(rows)),
        "y2": rng.random(len(rows)) < np.where(rows.clicked, 0.3, 0.002),
        "clicked_at": rows.shown_at.where(rows.clicked),
    }
    known = {
        "has_purchased": rows.reader_id % 5 == 0,
        "read_time": rows.story % 7 + 0.5,
        "clicked_before": rng.random(len(rows)) < 0.2,
        "avg_watch_time": rng.random(len(rows)),
        "is_mobile": rng.random(len(rows)) < 0.5,
        "likes": rng.geometric(0.1, len(rows)),
    }
    spec = drafted(settings, tmp_path, rows.assign(**outcomes, **known))
    assert spec.logs.time == "shown_at"
    assert set(spec.features.columns) == {"reader_id", "story", *known}


def events(count=300):
    return [{"event_id": n + 1, "user_id": n % 9, "n": n % 50, "clicked": n % 3 == 0} for n in range(count)]


@pytest.mark.parametrize("name", ["csv", "parquet", "jsonl"])
@pytest.mark.parametrize(
    ("more", "drafted_id"),
    [
        ([row | {"event_id": row["event_id"] + 300} for row in events()], "event_id"),
        (events(40), "event_id"),
        ([events()[7] | {"n": 49}], None),
        ([row | {"user_id": 99} for row in events()], None),
    ],
    ids=["unique", "copies", "one shared", "numbered in each file"],
)
def test_an_id_is_drafted_only_if_no_distinct_events_share_it(settings, tmp_path, monkeypatch, name, more, drafted_id):
    monkeypatch.setattr("freshrank_jobs.onboarding.sample.SAMPLE_ROWS", 100)
    write(tmp_path / f"logs/a.{name}", more)
    write(tmp_path / f"logs/b.{name}", events())
    assert init(settings, tmp_path, str(tmp_path / "logs"), "clicked")[0].logs.id == drafted_id


def test_a_user_with_one_row_each_is_the_group_and_never_the_id(settings, tmp_path):
    rows = [{"user_id": f"u{n}", "n": n % 50, "clicked": n % 3 == 0} for n in range(300)]
    spec, _ = init(settings, tmp_path, write(tmp_path / "log.csv", rows), "clicked")
    assert spec.group == "user_id"
    assert spec.logs.id is None


@pytest.mark.parametrize("given", ["", "/year=2026/month=01"])
def test_folders_by_the_calendar_get_a_path_that_works_next_month_and_are_no_features(settings, tmp_path, given):
    for day in (30, 31):
        for hour in range(3):
            folder = tmp_path / f"logs/year=2026/month=01/day={day}/hour={hour:02}/country={'ab'[hour % 2]}"
            write(folder / f"stream-2026-01-{day}-{hour:02}.jsonl", events(60))
    spec, _ = init(settings, tmp_path, f"{tmp_path}/logs{given}", "clicked")
    shutil.copytree(tmp_path / "logs/year=2026/month=01/day=31", tmp_path / "logs/year=2027/month=02/day=01")
    assert Source(spec.logs).periods() == ["2026-01-30", "2026-01-31", "2027-02-01"]
    assert {"year", "month", "day", "hour"}.isdisjoint(spec.features.columns)
    assert "country" in spec.features.columns


def test_the_draft_names_the_newest_day_that_is_complete(settings, tmp_path):
    today = datetime.now(UTC).date()
    write(tmp_path / f"logs/{today}/a.csv", events())
    assert f"--day {today} --partial" in init(settings, tmp_path, str(tmp_path / "logs"), "clicked")[1]
    write(tmp_path / f"logs/{today - timedelta(days=1)}/a.csv", events())
    assert f"--day {today - timedelta(days=1)}\n" in init(settings, tmp_path, str(tmp_path / "logs"), "clicked")[1]


def test_an_address_is_an_id_and_an_amount_that_is_mostly_zero_is_a_quantity(settings, tmp_path):
    rng, count = np.random.default_rng(0), 20_000
    hosts, is_paid = rng.lognormal(10, 1.2, 3000).astype(int), rng.random(count) < 0.1
    addresses = {
        "ip": rng.choice(hosts, count),
        "client_ip": rng.choice(hosts, count) + 3_232_235_520,
        "ipAddress": [f"10.{host % 200}.100.{host % 250}" for host in rng.choice(hosts, count)],
    }
    amounts = {
        "capital_gain": rng.choice(rng.integers(100, 20_000, 90), count) * is_paid,
        "tip": rng.integers(1, 40, count) * 50 * is_paid,
    }
    clicked = rng.random(count) < np.where(amounts["capital_gain"] % 2, 0.6, 0.1)
    spec = drafted(settings, tmp_path, pd.DataFrame(addresses | amounts | {"clicked": clicked}))
    assert spec.features.categorical == list(addresses)
    assert spec.features.numeric == list(amounts)
