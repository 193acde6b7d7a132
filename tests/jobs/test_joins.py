import pytest

from freshrank.errors import InputError
from freshrank.periods import shifted
from freshrank_jobs.extract import joins
from tests.builders import DAY
from tests.jobs.extracting import previewed, rows_of, run, write

PRICE = {"numeric": ["n", "price"]}


@pytest.mark.parametrize("small_bytes", [0, joins.TRAVELLING_BYTES])
@pytest.mark.parametrize(("key", "theirs"), [(["item", "shop"], "item"), ({"item": "sku", "shop": "shop"}, "sku")])
def test_a_key_may_be_several_columns_under_other_names(tmp_path, monkeypatch, key, theirs, small_bytes):
    monkeypatch.setattr(joins, "TRAVELLING_BYTES", small_bytes)
    keys = [(1, "a"), (1, "b"), (2, "a"), (None, "a"), (1, "a")]
    logs = [{"n": n, "item": item, "shop": shop, "clicked": 1} for n, (item, shop) in enumerate(keys)]
    prices = [{theirs: i, "shop": shop, "price": p} for i, shop, p in [("1.0", "a", 5), (1, "b", 6), ("", "a", 7)]]
    join = {"path": write(tmp_path / "prices.csv", prices), "key": key}
    found, _ = previewed(logs={"path": write(tmp_path / "logs.parquet", logs), "joins": [join]}, features=PRICE)
    assert [row["price"] for row in found] == [5, 6, None, None, 5]


def test_expanded_items_are_joined_under_the_tables_own_name(tmp_path):
    path = write(tmp_path / "logs.jsonl", [{"n": 0, "shown": [2, 1], "taps": [1]}])
    join = {"path": write(tmp_path / "t.parquet", [{"post_id": 1, "price": 5}]), "key": {"item": "post_id"}}
    found, _ = previewed(
        logs={"path": path, "expand": {"shown": "shown", "clicked": "taps"}, "joins": [join]}, features=PRICE
    )
    assert [(row["price"], row["click"]) for row in found] == [(None, 0), (5, 1)]


@pytest.mark.parametrize("logs", ["logs/{day}.csv", "logs"])
def test_a_feature_that_callers_send_comes_from_the_newest_copy_that_is_not_after_the_rows_day(
    settings, tmp_path, logs
):
    for n in range(-3, 1):
        write(tmp_path / f"logs/{shifted(DAY, n)}.csv", [{"n": n, "item": 1, "at": shifted(DAY, n), "clicked": 1}])
    for n in (-5, -3, -1, 1):
        write(tmp_path / f"prices/dt={shifted(DAY, n)}/a.csv", [{"item": 1, "price": n}])
    spec = {
        "path": f"{tmp_path}/{logs}",
        "time": "at",
        "joins": [{"path": f"{tmp_path}/prices/dt={{day}}", "key": "item"}],
    }

    def prices():
        manifests = run(settings, logs=spec, features=PRICE, serving={"sent": ["price"]})
        return [row["numbers"][1] for manifest in manifests for row in rows_of(settings, *manifest.slices)]

    assert prices() == [-3, -3, -1, -1]
    write(tmp_path / f"prices/dt={shifted(DAY, -2)}/a.csv", [{"item": 1, "price": -2}])
    assert prices() == [-3, -2, -1, -1]


@pytest.mark.parametrize(
    ("day", "key", "message"),
    [
        (1, "item", f"for {DAY} or an earlier day"),
        (0, {"item": "sku"}, "no column 'sku' in .*prices"),
        (0, {"itm": "item"}, r"no column 'itm' in .*logs\.csv.* Did you mean 'item'"),
        (0, ["item", "n"], "2 rows whose item is '1' and n is '0'"),
    ],
)
def test_a_join_that_cannot_work_is_explained(tmp_path, day, key, message):
    write(tmp_path / f"prices/{shifted(DAY, day)}.csv", [{"item": 1, "n": 0, "price": price} for price in (1, 2)])
    logs = {"path": write(tmp_path / "logs.csv", [{"n": 0, "item": 1, "clicked": 1}])}
    with pytest.raises(InputError, match=message):
        previewed(logs=logs | {"joins": [{"path": f"{tmp_path}/prices/{{day}}.csv", "key": key}]}, features=PRICE)
