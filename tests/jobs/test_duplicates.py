"""One event counts once, and rows that are merely alike stay."""

import numpy as np
import pandas as pd
import pytest

from freshrank.errors import InputError
from freshrank.periods import shifted
from freshrank_jobs.cli.check import check_spec
from freshrank_jobs.extract import engine
from tests.builders import DAY
from tests.jobs.extracting import rows_of
from tests.jobs.impressions import deliver, extracted, impressions, preview, refusal, spec_for

BEFORE = shifted(DAY, -1)
UNTIMED = {"time": None}


def counts(manifest):
    return manifest.kept, manifest.duplicates, sum(part.positives() for part in manifest.slices)


@pytest.fixture(params=["driver", "executors"])
def anywhere(request, spark, monkeypatch):
    if request.param == "executors":
        monkeypatch.setattr(engine, "DRIVER_BYTES", 0)


@pytest.mark.usefixtures("anywhere")
def test_an_event_counts_once_within_a_day_and_across_days_in_records_and_counters(settings, tmp_path):
    before, own = impressions(BEFORE), impressions()
    retried = own.sample(300, random_state=0).assign(at=lambda rows: rows["at"] + pd.Timedelta("1ms"))
    deliver(tmp_path, before, BEFORE)
    deliver(tmp_path, own)
    deliver(tmp_path, pd.concat([retried, before[-100:]]), name="1.csv")
    features = {"counters": {"stats": {"by": "item", "windows": ["7d"]}}}
    spec = spec_for(tmp_path, {"id": "event"}, features=features)
    extracted(settings, spec, BEFORE)
    manifest = extracted(settings, spec)[-1]
    assert counts(manifest) == (2000, 400, own.clicked.sum())
    assert manifest.read_rows == 2400
    assert len(rows_of(settings, *manifest.slices)) == 2000
    (snapshot,) = (settings.storage / "shop/snapshots" / DAY).glob("*/stats")
    assert pd.read_parquet(snapshot).impressions_7d.sum() == 4000


@pytest.mark.usefixtures("spark")
@pytest.mark.parametrize(
    "logs",
    [
        {},
        {"where": "user >= 0"},
        {"sql": "SELECT * FROM logs"},
        {"sql": "SELECT * FROM logs", "id": "event"},
        {"path": "FLAT"},
    ],
)
def test_copies_leave_the_revision_that_the_clean_logs_have(settings, tmp_path, logs):
    spec = spec_for(tmp_path, {key: value.replace("FLAT", f"{tmp_path}/logs") for key, value in logs.items()})
    deliver(tmp_path, own := impressions())
    clean = extracted(settings.model_copy(update={"storage": tmp_path / "clean"}), spec)[-1]
    deliver(tmp_path, pd.concat([own.sample(200, random_state=0)] * 2), name="1.parquet")
    manifest = extracted(settings, spec)[-1]
    assert counts(manifest) == (2000, 400, own.clicked.sum())
    assert manifest.revision == clean.revision


@pytest.mark.usefixtures("anywhere")
def test_a_file_that_is_delivered_twice_is_read_once_even_a_day_later(settings, tmp_path):
    deliver(tmp_path, before := impressions(BEFORE, users=2, items=2), BEFORE)
    extracted(settings, spec := spec_for(tmp_path, UNTIMED), BEFORE)
    own = impressions(users=2, items=2)
    for number, rows in enumerate([own, own, before]):
        deliver(tmp_path, rows, name=f"{number}.parquet")
    manifest = extracted(settings, spec)[-1]
    assert counts(manifest) == (2000, 4000, own.clicked.sum())
    assert len(manifest.slices) == 20


@pytest.mark.usefixtures("spark")
def test_a_day_that_only_repeats_the_one_before_is_refused(settings, tmp_path):
    for day in (BEFORE, DAY):
        deliver(tmp_path, impressions(BEFORE), day)
    with pytest.raises(InputError, match=f"All 2,000 usable rows of {DAY} are copies"):
        extracted(settings, spec_for(tmp_path))


@pytest.mark.parametrize("logs", [{}, {"id": "event"}])
def test_of_two_copies_the_one_with_the_click_stays(tmp_path, logs):
    own = impressions()
    deliver(tmp_path, pd.concat([own.assign(clicked=0), own[own.clicked == 1]]))
    found = preview(spec_for(tmp_path, logs))
    assert found.tally.kept == 2000
    assert found.label_rates()["click"] == own.clicked.mean()


def test_copies_are_found_where_no_column_is_named_like_a_user_or_an_item(tmp_path):
    own = impressions().rename(columns={"user": "c1", "item": "c2"})
    deliver(tmp_path, pd.concat([own, own.sample(20, random_state=0)]))
    assert preview(spec_for(tmp_path, features={"categorical": ["c1", "c2"]})).tally.duplicates == 20


def test_an_item_that_is_shown_twice_at_once_with_clicks_of_its_own_stays(tmp_path):
    own = impressions()
    again = own[:400].assign(clicked=lambda rows: rows.groupby("item").clicked.transform(np.roll, 1))
    deliver(tmp_path, rows := pd.concat([own, again]))
    found = preview(spec_for(tmp_path))
    assert found.tally.kept == 2400
    assert found.label_rates()["click"] == rows.clicked.mean()


def test_clicks_that_are_logged_again_among_plain_copies_stay_once(tmp_path):
    own = impressions()
    deliver(tmp_path, pd.concat([own.assign(clicked=0), own[own.clicked == 1], own[own.clicked == 0][:500]]))
    found = preview(spec_for(tmp_path))
    assert found.tally.kept == 2000
    assert found.label_rates()["click"] == own.clicked.mean()


def test_a_few_copies_that_have_gained_a_click_do_not_keep_the_others_in(tmp_path):
    own = impressions(count=20_000).assign(clicked=lambda rows: (rows.index % 100 == 0) * 1)
    again = own[:4000].assign(clicked=lambda rows: rows.clicked | (rows.index % 200 == 1))
    deliver(tmp_path, pd.concat([own, again]).sample(frac=1, random_state=0))
    assert preview(spec_for(tmp_path)).tally.kept == 20_000


@pytest.mark.usefixtures("spark")
def test_clicks_that_come_a_day_after_their_rows_stop_the_day(settings, tmp_path):
    late = (before := impressions(BEFORE))[before.clicked == 1][::3]
    deliver(tmp_path, before.assign(clicked=before.clicked.mask(before.index.isin(late.index), 0)), BEFORE)
    deliver(tmp_path, pd.concat([late, impressions()]))
    assert f"100% of the {len(late)} rows that were rejected because they repeat" in refusal(
        settings, spec_for(tmp_path)
    )


def test_a_copy_may_differ_in_a_feature(tmp_path):
    own = impressions().assign(route="first")
    deliver(tmp_path, pd.concat([own, own.sample(200, random_state=0).assign(route="retry")]))
    assert preview(spec_for(tmp_path, features={"categorical": ["user", "item", "route"]})).tally.duplicates == 200


def test_the_candidates_on_one_items_page_stay(tmp_path):
    rows = impressions().rename(columns={"item": "shown"})
    first = rows.iloc[rows.index // 4 * 4].reset_index(drop=True)
    rows = rows.assign(at=first["at"], user=first.user, item=first.shown, shown=rows.index % 4 + 4 * (first.user % 9))
    deliver(tmp_path, rows)
    tally = preview(spec_for(tmp_path, features={"categorical": ["user", "item", "shown"]})).tally
    assert (tally.kept, tally.suspected_copies) == (2000, 0)


def test_rows_without_an_id_stay(tmp_path):
    deliver(tmp_path, impressions().assign(event=lambda rows: rows.event.mask(rows.index % 2 == 0)))
    assert preview(spec_for(tmp_path, {"id": "event"})).tally.kept == 2000


def test_a_requests_id_names_each_of_its_items_only_where_they_are_expanded(tmp_path):
    requests = impressions(count=100).assign(shown="1|2|1", taps="2")
    deliver(tmp_path, pd.concat([requests, requests[:10]]))
    expanded = preview(spec_for(tmp_path, {"id": "event", "expand": {"shown": "shown", "clicked": "taps"}})).tally
    assert (expanded.kept, expanded.duplicates) == (300, 30)
    deliver(tmp_path, impressions().assign(event=lambda rows: rows.index // 4))
    with pytest.raises(InputError, match=r"logs.id \(event\) does not name one event"):
        preview(spec_for(tmp_path, {"id": "event"}))


@pytest.mark.usefixtures("spark")
def test_ids_that_start_again_each_day_are_refused(settings, tmp_path):
    spec = spec_for(tmp_path, {"id": "event"})
    for day in (BEFORE, DAY):
        deliver(tmp_path, impressions(day).assign(event=range(2000)), day)
    extracted(settings, spec, BEFORE)
    with pytest.raises(InputError, match="does not name one event"):
        extracted(settings, spec)


def zipf(random, count, values):
    return random.zipf(1.3, count) % values


@pytest.mark.usefixtures("anywhere")
@pytest.mark.parametrize("source", [DAY, BEFORE])
def test_rows_that_come_again_with_no_time_and_no_id_stop_the_day(settings, tmp_path, source):
    days = {day: impressions(day) for day in (BEFORE, DAY)}
    for day, rows in days.items():
        deliver(tmp_path, rows, day)
    assert not refusal(settings, spec := spec_for(tmp_path, UNTIMED), BEFORE)
    deliver(tmp_path, days[source].sample(frac=0.2, random_state=0), name="1.parquet")
    assert "the data check `copies`" in refusal(settings, spec)
    assert not refusal(settings, spec_for(tmp_path, UNTIMED | {"id": "event"}))


@pytest.mark.parametrize("shape", ["later", "scattered", "later among popular ids", "hourly"])
def test_copies_that_cannot_be_dropped_are_noticed(settings, tmp_path, shape):
    own, random = impressions(users=100_000), np.random.default_rng(0)
    own = own.assign(user=zipf(random, 2000, 5000)) if "popular" in shape else own.assign(at=own["at"].dt.floor("h"))
    rows = pd.concat([own, own.sample(frac=0.2, random_state=0)])
    deliver(tmp_path, rows.sample(frac=1, random_state=0) if shape == "scattered" else rows)
    with pytest.raises(InputError, match=r"`copies` would stop a run: .* come twice"):
        check_spec(settings, spec_for(tmp_path, {} if shape == "hourly" else UNTIMED), DAY)


def alike(seed):
    """Distinct events, many of which look the same. Returns the rows, the logs' keys and the categorical features."""
    random = np.random.default_rng(seed)
    rows = impressions(count=int(random.integers(500, 4000)), seed=seed, users=int(random.choice([3, 50, 300, 3000])))
    count, ids = len(rows), ["user", "item"]
    match seed % 8:
        case 0:  # a census
            return rows, UNTIMED, ids
        case 1:  # one whose label nearly follows from the features
            return rows.assign(clicked=((rows.item % 2 == 0) ^ (random.random(count) < 0.03)) * 1), UNTIMED, ids
        case 2:
            return rows.assign(user=zipf(random, count, 5000)), UNTIMED, ids
        case 3:
            return rows.assign(at=rows["at"].dt.floor(random.choice(["h", "min", "D"]))), {}, ids
        case 4:  # Each item is shown twice within the hour.
            twice = pd.concat([rows, rows.assign(clicked=(random.random(count) < 0.2) * 1)])
            return twice.assign(at=twice["at"].dt.floor("h")), {}, ids
        case 5:  # busy seconds, and few kinds of row
            return rows.assign(at=rows["at"].dt.floor("s"), kind=rows.item % random.choice([4, 40])), {}, ["kind"]
        case 6:  # requests of ten items, of which only the topic is a feature
            first = rows.iloc[rows.index // 10 * 10].reset_index(drop=True)
            return rows.assign(at=first["at"], user=first.user, topic=rows.item % 8), {}, ["user", "topic"]
    # Guests share one id, and see a few items.
    soon = pd.Timestamp(DAY, tz="UTC") + pd.to_timedelta(random.integers(0, 3600, count), unit="s")
    return rows.assign(at=soon, user=0, item=rows.item % 5), {}, ids


def test_rows_that_are_alike_but_distinct_raise_a_false_alarm_at_most_twice_in_a_hundred(tmp_path):
    alarms = []
    for seed in range(200):
        rows, logs, ids = alike(seed)
        deliver(tmp_path, rows)
        tally = preview(spec_for(tmp_path, logs, features={"categorical": ids})).tally
        alarms += [seed] if tally.duplicates or tally.suspected_copies else []
    print(f"False alarms in 200 simulations of alike rows: {len(alarms)}")
    assert len(alarms) <= 4, alarms


@pytest.mark.parametrize("path", ["logs/{day}", "logs"])
@pytest.mark.parametrize("misplaced", ["early", "late"])
def test_the_repair_of_a_day_that_shared_rows_with_the_next_loses_none_and_doubles_none(
    settings, tmp_path, misplaced, path
):
    days = [shifted(DAY, -2), BEFORE, DAY]
    first, second, third = map(impressions, days)
    early = second[:300].assign(at=lambda rows: rows["at"] - pd.Timedelta("12h"))
    late = first[-300:].assign(at=lambda rows: rows["at"] + pd.Timedelta("12h"))
    deliver(tmp_path, pd.concat([first, early]) if misplaced == "early" else first[:-300], days[0])
    deliver(tmp_path, second if misplaced == "early" else pd.concat([late, second]), BEFORE)
    extracted(settings, spec := spec_for(tmp_path, {"id": "event", "path": f"{tmp_path}/{path}"}), BEFORE)
    deliver(tmp_path, first, days[0])
    deliver(tmp_path, third)
    assert [manifest.kept for manifest in extracted(settings, spec)] == [2000] * 3
