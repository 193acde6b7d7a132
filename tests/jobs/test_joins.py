import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from freshrank.errors import InputError
from freshrank.logs.arrays import ENCODED
from freshrank.logs.input_files import InputFiles
from freshrank.logs.parts import Wanted
from freshrank.periods import shifted
from freshrank_jobs.extract import joins, keyed_tables
from freshrank_jobs.extract.days import Days
from freshrank_jobs.extract.engine import Engine
from freshrank_jobs.extract.reader import Inventory
from tests.builders import DAY, make_spec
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


def priced(tmp_path, items, prices, table="prices.csv", **logs):
    rows = [{"n": n, "item": item, "at": DAY, "clicked": 1} for n, item in enumerate(items)]
    join = {"path": write(tmp_path / table, [{"item": item, "price": price} for item, price in prices]), "key": "item"}
    return {"logs": {"path": write(tmp_path / "logs.csv", rows), "joins": [join], **logs}, "features": PRICE}


def test_a_spec_with_only_joins_starts_no_spark(settings, tmp_path, monkeypatch):
    monkeypatch.setattr("freshrank_jobs.context.Context.start_spark", lambda *_: pytest.fail("Spark was started"))
    (manifest,) = run(settings, **priced(tmp_path, "ab", [("a", 5), ("b", 6)]))
    assert sorted(row["numbers"][1] for row in rows_of(settings, *manifest.slices)) == [5, 6]


def test_an_empty_key_matches_nothing_as_in_an_export(tmp_path):
    rows, _ = previewed(**priced(tmp_path, ["", "a"], [("", 1), ("", 2), ("a", 3)]))
    assert [row["price"] for row in rows] == [None, 3]


def test_a_key_that_has_lost_digits_is_refused_in_the_logs_and_in_the_table(tmp_path):
    with pytest.raises(InputError, match="item is an id that has lost digits"):
        previewed(**priced(tmp_path, ["1.23457E+12", "a"], [("a", 3)]))
    with pytest.raises(InputError, match=r"prices\.csv has a row in which item is an id that has lost digits"):
        previewed(**priced(tmp_path, ["a"], [("1.23457E+12", 3)]))


def test_a_malformed_line_of_a_table_is_named(tmp_path):
    sections = priced(tmp_path, "a", [(f"a{n}", n) for n in range(200)])
    with (tmp_path / "prices.csv").open("a") as file:
        file.write("b,1,2,3\r\n")
    with pytest.raises(InputError, match="has a malformed line: 'b,1,2,3"):
        previewed(**sections)


@pytest.mark.usefixtures("spark")
def test_a_query_must_give_the_key(tmp_path):
    with pytest.raises(InputError, match="no column 'item'"):
        previewed(**priced(tmp_path, "a", [("a", 3)], sql="SELECT n, `at`, clicked FROM logs", time="at"))


@pytest.fixture
def large(tmp_path, monkeypatch):
    """The logs, and a table that takes many chunks and ranges. It lacks a third of their keys."""
    monkeypatch.setattr(joins, "TRAVELLING_BYTES", 0)
    monkeypatch.setattr(joins, "JOINED_BYTES", 20_000)
    monkeypatch.setattr(keyed_tables, "CHUNK_BYTES", 1)
    monkeypatch.setattr(keyed_tables, "RANGE_BYTES", 80_000)
    random = np.random.default_rng(0)
    items = random.permutation(10_000)
    table = pd.DataFrame({"item": items.astype(str), "brand": [f"b{item}" for item in items], "price": items / 2})
    (tmp_path / "items").mkdir()
    for number in range(5):
        table[number::5].to_parquet(tmp_path / f"items/{number}.parquet", index=False)
    pd.DataFrame({"item": random.integers(0, 15_000, 3000), "clicked": 1}).to_parquet(tmp_path / "logs.parquet")
    logs = {"path": f"{tmp_path}/logs.parquet", "joins": [{"path": f"{tmp_path}/items", "key": "item"}]}
    return {"logs": logs, "features": {"categorical": ["item", "brand"], "numeric": ["price"]}}


def joined_pieces(sections, engine):
    spec = make_spec(**sections)
    days = Days.open(spec, InputFiles.find(spec, DAY), Inventory(Wanted.of(spec), engine), [DAY])
    return [rows for task in days.map(lambda _, tables: [rows for *_, rows in tables]) for rows in task]


def assert_joined(rows):
    assert [row["brand"] for row in rows] == [f"b{row['item']}" if int(row["item"]) < 10_000 else None for row in rows]
    assert [row["price"] for row in rows] == [int(row["item"]) / 2 if row["brand"] else None for row in rows]
    assert len(rows) == 3000


def test_a_large_table_is_joined_from_files_with_small_dictionaries(large, tmp_path):
    pieces = joined_pieces(large, Engine(scratch=tmp_path / "scratch"))
    assert_joined(pa.concat_tables(pieces).to_pylist())
    assert len(list(tmp_path.glob("scratch/index-*"))) > 1
    assert len(pieces) > 1
    assert {rows["brand"].type for rows in pieces} == {ENCODED}
    assert all(len(rows["brand"].chunk(0).dictionary) <= len(rows) for rows in pieces)


def test_executors_download_a_large_table_from_a_server(large, tmp_path, spark):
    @dataclass(frozen=True)
    class OnAServer:
        path: Path
        name: str = ""

        def __truediv__(self, name):
            return OnAServer(self.path / name, name)

        def upload(self, source):
            shutil.copy(source, self.path)

        def download(self, target):
            shutil.copy(self.path, target)

    pieces = joined_pieces(large, Engine(lambda: spark, OnAServer(tmp_path), has_executors=True))
    assert_joined(pa.concat_tables(pieces).to_pylist())


def test_a_preview_keeps_only_its_own_keys_of_a_large_table(large, monkeypatch):
    kept, stored = [], keyed_tables._stored
    monkeypatch.setattr(keyed_tables, "_stored", lambda *piece: kept.append(len(piece[1])) or stored(*piece))
    assert_joined(previewed(**large)[0])
    assert sum(kept) < 2 * 3000


def test_a_key_that_two_files_of_a_large_table_have_is_named(large, tmp_path):
    write(tmp_path / "items/late.parquet", [{"item": 77, "brand": "x", "price": 1.0}])
    with pytest.raises(InputError, match="items has 2 rows whose item is '77'"):
        joined_pieces(large, Engine(scratch=tmp_path / "scratch"))
