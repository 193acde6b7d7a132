"""Columns that a query only hands on stay out of Spark, and its rows are the same as if they had gone through."""

import math
from datetime import timedelta

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from freshrank.errors import FreshrankError
from freshrank.logs.input_files import InputFiles
from freshrank.logs.parts import Wanted
from freshrank.spec.sql import keeps_order, only_handed_on
from freshrank_jobs.extract import queries, reader
from freshrank_jobs.extract.days import Days
from freshrank_jobs.extract.engine import Engine
from tests.builders import DAY, make_spec
from tests.jobs.extracting import NOON, write


@pytest.mark.parametrize(
    ("query", "handed_on"),
    [
        ("SELECT * FROM logs WHERE a > 1 ORDER BY b", "c"),
        ("SELECT l.a, b AS d, c + 1 AS e FROM logs l", "a b"),
        ("WITH t AS (SELECT a AS d, b, c FROM logs) SELECT * FROM (SELECT d AS e, b FROM t) WHERE e > 1", "b c"),
        ("SELECT * FROM logs JOIN t USING (a) WHERE b IN (SELECT c FROM logs)", ""),
        ("SELECT *, EXISTS (SELECT * FROM t WHERE t.k = a) AS e FROM logs", "b c"),
        ("SELECT * FROM logs JOIN (SELECT a, count(*) AS n FROM logs GROUP BY 1) USING (a)", "b c"),
        ("SELECT a AS needed, b.field FROM logs", "c"),
        ("SELECT a AS Needed, b FROM logs", "b c"),
        ("SELECT x.a, y.b FROM logs x, logs y", ""),
        ("WITH t AS (SELECT * FROM logs) SELECT x.a, y.b FROM t x, t y", ""),
        ("SELECT DISTINCT * FROM logs", ""),
        ("SELECT * FROM logs GROUP BY ALL", ""),
        ("SELECT a, b FROM logs ORDER BY 1 LIMIT 9", ""),
        ("SELECT a FROM logs UNION ALL SELECT b FROM t", ""),
        ("SELECT *, hash(*) AS h FROM logs", ""),
        ("SELECT *, to_json(struct(l.*)) AS j FROM logs l", ""),
        ("SELECT * FROM logs NATURAL JOIN t", ""),
        ("SELECT * FROM logs l (x, y, z) WHERE x > 1", ""),
        ("SELECT * FROM t WHERE k IN (SELECT * FROM (SELECT a FROM logs))", ""),
        ("SELECT * FROM logs WHERE IDENTIFIER('a') IS NULL", ""),
    ],
)
def test_a_column_is_handed_on_only_if_nothing_can_depend_on_its_value(query, handed_on):
    assert only_handed_on(query, ["a", "b", "c"], ["needed"]) == handed_on.split()


@pytest.mark.parametrize(
    ("rest", "is_kept"),
    [
        ("FROM logs WHERE a > 1", True),
        ("FROM logs ORDER BY a", False),
        ("FROM logs, t", False),
        ("FROM logs WHERE a IN (SELECT a FROM t)", False),
        (", rank() OVER (ORDER BY a) AS r FROM logs", False),
    ],
)
def test_only_a_query_that_takes_rows_one_by_one_keeps_their_order(rest, is_kept):
    assert keeps_order(f"SELECT * {rest}") == is_kept


@pytest.fixture
def days_with(tmp_path, monkeypatch, request):
    """Three files, each a task, of which one stores `user` as a number and one lacks `tags`."""
    monkeypatch.setattr(reader, "LEAST_TASK_BYTES", 1)
    (tmp_path / DAY).mkdir()
    for file in range(3):
        numbers = range(40 * file, 40 * file + 40)
        columns = {"n": numbers, "at": [NOON + timedelta(seconds=n) for n in numbers], "clicked": [0, 1] * 20}
        columns |= {"user": [f"u{n % 7}" if file else n % 7 for n in numbers], "price": [0.1, math.nan, None, 2] * 10}
        columns |= {"tags": [["a", str(n)] for n in numbers]} if file != 1 else {}
        pq.write_table(pa.table(columns), tmp_path / DAY / f"{file}.parquet")
    clicks = write(tmp_path / "clicks.parquet", [{"k": n} for n in (3, 3, 3, 39, 40, 40, 119, 500)])

    def make(query, **logs):
        logs |= {"path": f"{tmp_path}/{{day}}", "time": "at", "sql": query, "tables": {"clicks": {"path": clicks}}}
        spec = make_spec(logs=logs, features={"categorical": ["user"], "numeric": ["price"], "multi": {"tags": {}}})
        engine = Engine(lambda: request.getfixturevalue("spark"))
        return Days.open(spec, InputFiles.find(spec, DAY), reader.Inventory(Wanted.of(spec), engine), [DAY])

    return make


def rows_of(days):
    tasks = days.map(lambda _, logged: [rows for _, _, rows in logged])
    tables = (reader.in_plain_types(rows).select(sorted(rows.column_names)) for task in tasks for rows in task)
    return sorted(
        f"{rows.schema.types} {row}".replace("<item", "<element") for rows in tables for row in rows.to_pylist()
    )


@pytest.mark.parametrize(
    ("query", "logs", "count"),
    [
        ("SELECT * FROM logs WHERE at >= :start AND n % 3 = 0 ORDER BY n DESC", {"where": "n > 9"}, 40),
        ("SELECT * FROM logs WHERE n < 9 OR n > 110", {"where": "price > 1 OR user = '3'"}, 18),
        ("SELECT * FROM logs WHERE n > 9", {"derive": {"user": "upper(user)"}}, 110),
        ("SELECT * FROM logs FULL JOIN clicks ON k = n", {}, 124),
        ("SELECT at, clicked, tags, user AS price, price AS user FROM logs JOIN clicks ON k = n", {}, 7),
        (
            "SELECT *, array(n, 1) AS a FROM logs",
            {"expand": {"shown": "a", "clicked": "a"}, "where": "abs(n) > 1"},
            240,
        ),
    ],
)
def test_rows_are_the_same_as_if_all_columns_went_through_spark(days_with, spark, monkeypatch, query, logs, count):
    days = days_with(query, **logs)
    assert queries.stand_ins(days.query(lambda: spark, DAY).result).keys() >= {"user", "price"}
    completed = rows_of(days)
    monkeypatch.setattr(queries, "only_handed_on", lambda *_: [])
    assert len(completed) == count
    assert completed == rows_of(days_with(query, **logs))


@pytest.mark.parametrize("position", [40, 1 << 30])
def test_a_row_that_its_file_no_longer_has_stops_the_task(days_with, position):
    days = days_with("SELECT * FROM logs")
    files = days.inventory.reader(days.spec.logs, days.input_files.logs)
    with pytest.raises(FreshrankError, match=r"0\.parquet changed while it was read"):
        list(files.beside(iter([pa.table({reader.ADDRESS: [0, position]})])))
