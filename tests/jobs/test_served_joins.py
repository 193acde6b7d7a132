"""A row is joined to the copy of a table that was being served at its time, and no older row to one that knows it."""

import shutil
from datetime import UTC, datetime, timedelta

import numpy as np
import pandas as pd
import pytest
import time_machine

from freshrank.errors import InputError
from freshrank.periods import shifted
from freshrank.state.workspace import open_workspace
from freshrank_jobs.cli.check import check_spec
from freshrank_jobs.context import Context
from freshrank_jobs.extract.join_checks import FALSE_ALARMS, knows_outcomes
from freshrank_jobs.stages.extract import extract
from tests.builders import DAY, dataset_named
from tests.jobs.extracting import rows_of
from tests.jobs.impressions import deliver, extracted, impressions, preview, refusal, spec_for

pytestmark = pytest.mark.usefixtures("spark")
DAYS = [shifted(DAY, offset) for offset in range(5)]
PRICED = {"numeric": ["hour", "price"]}


def table(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pd.DataFrame({"item": range(40)} | columns).to_csv(path, index=False)
    return {"path": str(path), "key": "item"}


def deliver_hours(folder, day):
    rows = impressions(day, 500)
    deliver(folder, rows.assign(hour=rows["at"].dt.hour, text=rows["at"].dt.strftime("%Y-%m-%d %H:%M:%S")), day)


def prices_by_hour(settings, manifest):
    found = pd.DataFrame([row["numbers"][:2] for row in rows_of(settings, *manifest.slices)]).fillna(-1)
    assert (found.groupby(0)[1].nunique() == 1).all()
    return found.groupby(0)[1].first().tolist()


@pytest.mark.parametrize("logs", [{}, {"path": "FLAT", "time": "text"}, {"sql": "SELECT * FROM logs"}])
def test_a_row_gets_the_copy_of_an_undated_table_that_was_live(settings, tmp_path, logs):
    logs = {key: value.replace("FLAT", f"{tmp_path}/logs") for key, value in logs.items()}
    for number, day in enumerate(DAYS[:3]):
        deliver_hours(tmp_path, day)
        spec = spec_for(tmp_path, logs | {"joins": [table(tmp_path / "items.csv", price=number)]}, features=PRICED)
        manifests = extracted(settings, spec, day)
    expected = [[0] * 24, [0] * 24, [0] * 6 + [1] * 18]
    assert [prices_by_hour(settings, each) for each in manifests] == expected
    edited = spec.model_copy(update={"group": "user"})
    assert [prices_by_hour(settings, each) for each in extracted(settings, edited, day)] == expected


@pytest.mark.parametrize(
    "logs",
    [
        {"time": "shown", "derive": {"shown": "to_timestamp(text)"}},
        {"time": "local", "time_format": "dd/MM/yyyy HH:mm"},
        {"time": "noted"},
        {"time": "shown", "derive": {"shown": "to_timestamp(noted)"}},
    ],
    ids=["derived", "in a pattern", "joined", "derived from a join"],
)
def test_a_flat_log_gets_the_served_copy_wherever_its_time_comes_from(settings, tmp_path, logs):
    rows = pd.concat([impressions(day, 500) for day in DAYS[:3]])
    text, local = (rows["at"].dt.strftime(form) for form in ("%Y-%m-%d %H:%M:%S", "%d/%m/%Y %H:%M"))
    rows.assign(hour=rows["at"].dt.hour, text=text, local=local).to_parquet(tmp_path / "all.parquet", index=False)
    rows[["event"]].assign(noted=text).to_parquet(tmp_path / "times.parquet", index=False)
    for number, day in enumerate(DAYS[:3]):
        table(tmp_path / f"items/{day}.csv", price=number)
    joins = [
        {"path": f"{tmp_path}/items/{{day}}.csv", "key": "item"},
        {"path": f"{tmp_path}/times.parquet", "key": "event"},
    ]
    spec = spec_for(tmp_path, logs | {"path": f"{tmp_path}/all.parquet", "joins": joins}, features=PRICED)
    prices = [prices_by_hour(settings, manifest) for manifest in extracted(settings, spec, DAYS[2])]
    assert prices == [[0] * 24, [0] * 24, [0] * 6 + [1] * 18]


def test_rows_whose_served_copy_has_been_lost_get_the_newest(settings, tmp_path):
    for number, day in enumerate(DAYS[:2]):
        for folder in settings.storage.glob("shop/copies"):
            shutil.rmtree(folder)
        deliver_hours(tmp_path, day)
        spec = spec_for(tmp_path, {"joins": [table(tmp_path / "items.csv", price=number)]}, features=PRICED)
        manifests = extracted(settings, spec, day)
    assert prices_by_hour(settings, manifests[-1]) == [1] * 24


def test_a_copy_that_a_late_run_took_is_not_joined_to_the_rows_before_it(settings, tmp_path):
    for number, (day, hour) in enumerate(zip(DAYS[:3], (1, 15, 1), strict=True)):
        deliver_hours(tmp_path, day)
        spec = spec_for(tmp_path, {"joins": [table(tmp_path / "items.csv", price=number)]}, features=PRICED)
        moment = datetime.fromisoformat(day).replace(tzinfo=UTC) + timedelta(days=1, hours=hour)
        with time_machine.travel(moment, tick=False):
            manifests = extracted(settings, spec, day)
    assert prices_by_hour(settings, manifests[-1]) == [0] * 15 + [1] * 9


def test_a_dated_table_gives_features_as_served_and_labels_and_sent_features_as_of_the_rows_day(settings, tmp_path):
    for number, day in enumerate(DAYS[:3]):
        deliver_hours(tmp_path, day)
        table(tmp_path / f"items/{day}.csv", price=number, stock=number, good=number // 2)
    spec = spec_for(
        tmp_path,
        {"joins": [{"path": f"{tmp_path}/items/{{day}}.csv", "key": "item"}]},
        features={"numeric": ["hour", "price", "stock"]},
        labels={"click": "clicked", "good": "good"},
        serving={"sent": ["stock"]},
        schedule={"cron": "0 2 * * *", "window": "1h"},
    )
    manifest = extracted(settings, spec, DAYS[2])[-1]
    assert prices_by_hour(settings, manifest) == [0] * 3 + [1] * 21
    assert {(row["numbers"][2], row["labels"][1]) for row in rows_of(settings, *manifest.slices)} == {(2, 1)}


def test_new_items_pass_the_data_checks_but_a_table_that_breaks_is_not_served(settings, tmp_path):
    def run(number, **columns):
        rows = impressions(DAYS[number]).assign(item=lambda rows: rows.item + 40 * number * (rows.index % 2))
        deliver(tmp_path, rows, DAYS[number])
        items = np.arange(40 * (number + 1))
        join = table(tmp_path / "items.csv", **({"item": items, "price": items % 7, "topic": items % 4} | columns))
        features = {"categorical": ["user", "topic"], "numeric": ["price"]}
        return spec_for(tmp_path, {"joins": [join]}, features=features), DAYS[number]

    for number in range(4):
        assert not refusal(settings, *run(number))
    with pytest.raises(InputError, match=r"joined table has changed too much .* price is missing in 100%"):
        extracted(settings, *run(4, price=None))
    with pytest.raises(InputError, match=r"joined table has changed too much .* a typical value of price"):
        extracted(settings, *run(4, price=np.arange(200) % 7 * 1000 + 1000))
    assert not refusal(settings, *run(4))


@pytest.mark.parametrize("items", [40, 2000])
def test_a_column_that_counts_the_rows_own_clicks_is_named(settings, tmp_path, items):
    days = {day: impressions(day, items=items) for day in DAYS[:3]}
    for day, rows in days.items():
        deliver(tmp_path, rows, day)
    clicks = pd.concat(days.values()).groupby("item").clicked.sum()
    join = table(tmp_path / "items.csv", item=clicks.index, topic=clicks.index % 4, total=clicks.to_numpy())
    features = {"categorical": ["user", "topic"], "numeric": ["popularity"]}
    logs = {"joins": [join], "derive": {"popularity": "log1p(total)"}}
    with pytest.raises(InputError, match="The joined column 'total' knows the label 'click'"):
        extracted(settings, spec_for(tmp_path, logs, features=features), DAYS[2])
    assert extracted(settings, spec_for(tmp_path, logs, features=features, gate={"trusted": ["popularity"]}), DAYS[2])


def keyed(seed):
    """Each key's true rate, its rows and its clicks."""
    random = np.random.default_rng(seed)
    count, mean = random.choice([50, 300, 3000]), random.choice([0.02, 0.2, 0.5])
    rates = random.beta(spread := random.choice([0.5, 5, 500]), spread * (1 - mean) / mean, count)
    shown = [random.poisson(2, count) + 1, random.poisson(40, count), np.minimum(random.zipf(1.5, count), 5000)][
        seed % 3
    ]
    if seed % 10 == 0:  # Each request has exactly one click.
        return rates, shown * 5, shown
    return rates, shown, random.binomial(shown, rates)


def knows(values, shown, clicks):
    return knows_outcomes(values, shown, clicks, FALSE_ALARMS)


def test_an_honest_attribute_raises_a_false_alarm_at_most_twice_in_a_hundred():
    alarms = []
    for seed in range(200):
        rates, shown, clicks = keyed(seed)
        honest = [rates, np.round(rates, 1), np.random.default_rng(seed).random(len(rates)), shown][seed // 3 % 4]
        alarms += [seed] * knows(honest, shown, clicks)
    print(f"False alarms in 200 simulations of an honest attribute: {len(alarms)}")
    assert len(alarms) <= 4, alarms


@pytest.mark.parametrize("leak", [lambda shown, clicks: clicks, lambda shown, clicks: (clicks + 1) / (shown + 10)])
@pytest.mark.parametrize("mean_rows", [0, 2, 40])
def test_counts_and_rates_are_found_for_keys_of_any_size(leak, mean_rows):
    random = np.random.default_rng(0)
    shown = random.poisson(mean_rows, 1000) + 1
    clicks = random.binomial(shown, random.beta(2, 8, 1000))
    assert knows(leak(shown, clicks), shown, clicks)


def test_joins_that_miss_and_columns_that_collide_are_reported(settings, tmp_path, spark, capsys, monkeypatch):
    deliver(tmp_path, (rows := impressions()).assign(item=rows.item.map("SKU{}".format)))
    items = table(tmp_path / "items.csv", item=[f"SKU{item}".ljust(5) for item in range(40)], country="JP")
    pd.DataFrame({"user": range(1500), "country": "FR"}).to_csv(tmp_path / "users.csv", index=False)
    joins = [items, {"path": f"{tmp_path}/users.csv", "key": "user"}]
    spec = spec_for(tmp_path, {"joins": joins}, features={"categorical": ["item", "country"]})
    collision, miss = dataset_named(open_workspace(settings, "shop"), extract(Context(settings, spec, DAY))).notes
    assert f"country is both in {items['path']} and in {tmp_path}/users.csv" in collision
    assert f"{(rows.item < 10).mean():.1%} of the rows have a key that is not in {items['path']}, such as 'SKU" in miss
    assert preview(spec, spark=spark).notes == [collision, miss]
    monkeypatch.setattr("freshrank_jobs.onboarding.services.checks_of_services", lambda *_: {})
    check_spec(settings, spec, DAY)
    assert "of the rows have a key that is not in" in " ".join(capsys.readouterr().out.split())


def test_a_count_that_a_query_joins_is_named_and_an_honest_column_is_not(settings, tmp_path):
    deliver(tmp_path, rows := impressions(count=6000, items=1500))
    clicks = rows.groupby("item").clicked.sum()
    items = table(tmp_path / "items.csv", item=clicks.index, total=clicks.to_numpy(), topic=clicks.index % 4)
    logs = {"sql": "SELECT * FROM logs LEFT JOIN items USING (item)", "tables": {"items": {"path": items["path"]}}}
    with pytest.raises(InputError, match="The joined column 'total' knows the label 'click'"):
        extracted(settings, spec_for(tmp_path, logs, features={"categorical": ["user", "topic"], "numeric": ["total"]}))
    assert extracted(settings, spec_for(tmp_path, logs, features={"categorical": ["user", "topic"]}))[0].kept == 6000


def test_an_attribute_that_tells_the_length_of_lists_with_one_click_each_is_honest(tmp_path, spark):
    rows, random = impressions(count=4000), np.random.default_rng(0)
    shown = [random.choice(300, 5 if user % 2 else 12, replace=False) for user in rows.user]
    deliver(tmp_path, rows[["at", "user"]].assign(shown=shown, taps=[own[:1] for own in shown]))
    users = table(tmp_path / "users.csv", item=range(1500), device=np.arange(1500) % 2) | {"key": {"user": "item"}}
    logs = {"expand": {"shown": "shown", "clicked": "taps"}, "joins": [users]}
    assert preview(spec_for(tmp_path, logs, features={"categorical": ["item", "device"]}), spark=spark).tally.kept


@pytest.mark.parametrize("how", ["a growing file", "a query"])
def test_a_change_to_an_undated_table_is_no_correction_of_the_days_before(settings, tmp_path, how):
    revisions = []
    for number, day in enumerate(DAYS[:2]):
        join = table(tmp_path / "items.csv", price=number)
        deliver_hours(tmp_path, day)
        pd.concat(map(pd.read_parquet, sorted(tmp_path.glob("logs/*/*")))).to_parquet(tmp_path / "all.parquet")
        logs = {"path": f"{tmp_path}/all.parquet", "joins": [join]}
        if how == "a query":
            logs = {"sql": "SELECT * FROM logs JOIN items USING (item)", "tables": {"items": {"path": join["path"]}}}
        spec = spec_for(tmp_path, logs, features=PRICED, serving={"sent": ["price"]})
        revisions.append(extracted(settings, spec, day)[0].revision)
    assert revisions[0] == revisions[1]
