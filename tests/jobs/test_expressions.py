"""Plain expressions are evaluated with Arrow. They give what Spark gives, and start no JVM."""

import math
import random
from datetime import date
from decimal import Decimal

import pyarrow as pa
import pytest
from pyspark.sql import functions as sql

from freshrank.errors import InputError
from freshrank.logs.arrays import FAULT
from freshrank.logs.rejections import by_message
from freshrank.logs.values import plain_numbers
from freshrank.spec.logs import Logs
from freshrank_jobs.extract.expressions import Expressions, Step, converted, field_of, tally
from freshrank_jobs.extract.plain_sql import as_truths
from freshrank_jobs.extract.spark_sql import configure, evaluated_by_spark
from freshrank_jobs.onboarding.preview import Preview
from tests.builders import DAY, make_spec
from tests.jobs.extracting import numbered, previewed, rows_of, run, write

WRITTEN = ["0", "1", "2", "-1", "0.1", "1,5", "10", "9", " 7 ", "1e3", "1e25", "0.1000000000000000005", "NA", "", "x"]
NUMBERS = {
    "tiny": (pa.int8(), [0, 1, 2, -1, 127, -128]),
    "i": (pa.int32(), [0, 1, 2, 7, 2**24 + 1, 2**31 - 1, -(2**31)]),
    "big": (pa.int64(), [0, 1, -1, 7, 2**53 + 1, 2**24 + 1, 2**63 - 1]),
    "f": (pa.float32(), [0.0, -0.0, 0.1, 1.0, 2.0**24, math.nan, math.inf]),
    "d": (pa.float64(), [0.0, -0.0, 0.1, 0.3, 1.0, 2.0**53, math.nan, -math.inf]),
    "price": (pa.decimal128(9, 2), list(map(Decimal, ["0", "0.10", "1.00", "2.50", "-7.77", "9999999.99"]))),
    "written": (pa.string(), WRITTEN),
}
TEXTS = {
    "word": (pa.string(), ["a", "A", "ab", "b", "", "é", "İ", "a\nb", "Bot", "\U0001f600", "\uffff"]),
    "who": (pa.string(), ["7", "7.0", "007", "guest", "0"]),
}
TRUTHS = {"flag": (pa.bool_(), [True, False]), "said": (pa.string(), ["true", "false", "TRUE", "false", "y", "?"])}
OTHERS = {"on": (pa.date32(), [date(2026, 3, 9), date(2026, 3, 10)]), "off": (pa.date32(), [date(2026, 3, 10)])}
# N is a number, T a text, C a condition, and O a comparison.
GRAMMAR = {
    "N": [
        [*NUMBERS, *NUMBERS, "u.p", "0", "1", "-1", "7", "0.1", "2.50", "1e-1", "16777216", "9007199254740993", "NULL"],
        ["( N + N )", "N - N", "N * N", "N / N", "- ( N )", "coalesce( N , N )", "if( C , N , N )"],
        ["CASE WHEN C THEN N WHEN C THEN N END"],
    ],
    "T": [[*TEXTS, *TEXTS, "'a'", "'7'", "''", "'\uffff'"], ["coalesce( T , T )", "if( C , T , T )"]],
    "C": [
        [*TRUTHS, "flag = 1", "i = true", "written = true", "said = 'true'", "`on` < off", "NULL", "true"],
        ["N O N", "N O N", "N O N", "T O T", "N IS NULL", "T IS NOT NULL", "( C ) IS NOT TRUE", "( C ) O ( C )"],
        [
            "C AND C",
            "C OR C",
            "NOT C",
            "coalesce( C , false)",
            "N IS DISTINCT FROM N",
            "i O big IS NULL",
            "i O d = flag",
        ],
        [
            "N BETWEEN N AND N",
            "N NOT BETWEEN 0 AND 2",
            "N IN (0, 1, 7)",
            "N NOT IN ( N , 0.1)",
            "T IN ('a', '7', NULL)",
        ],
        ["T NOT IN ('7', 'b')", "T LIKE 'a_b'", "T NOT ILIKE '%bot%'", "T ILIKE '_'", "T LIKE 'a%'"],
    ],
    "O": [["=", "!=", "<", "<=", ">", ">=", "<=>", "==", "<>"]],
}


def drawn(rng, symbol, depth):
    if symbol not in GRAMMAR:
        return symbol
    leaves, *rules = GRAMMAR[symbol]
    if not (depth and rules) or rng.random() < 0.25:
        return rng.choice(leaves)
    return " ".join(drawn(rng, word, depth - 1) for word in rng.choice(rng.choice(rules)).split(" "))


def random_rows(rng, count=150):
    kinds = NUMBERS | TEXTS | TRUTHS | OTHERS
    columns = {name: pa.array(rng.choices([*values, None], k=count), kind) for name, (kind, values) in kinds.items()}
    return pa.table(columns | {"u": pa.StructArray.from_arrays([columns["written"][::-1]], ["p"])})


def expressions_of(rows, sources, **logs):
    steps = [Step(f"r{at}", "it", source) for at, source in enumerate(sources)]
    expressions = Expressions.of(Logs(path="any", **logs), steps, logs.get("derive", ()), "the logs")
    return expressions.on(rows.schema, lambda path: tally([field_of(rows[path[0]].chunk(0), path)], None))


def shown(column):
    """Spark may give a decimal more room for digits, which changes no value."""
    return str(column.type) * (not pa.types.is_decimal(column.type)), list(map(repr, column.to_pylist()))


@pytest.mark.parametrize("seed", range(2))
def test_random_plain_expressions_give_what_spark_gives(spark, seed):
    rows = random_rows(rng := random.Random(seed))
    sources = [drawn(rng, rng.choice("CCCNT"), rng.choice([1, 2, 2, 3])) for _ in range(200)]
    sources = [
        source for source in sources if source not in ("NULL", "true") and expressions_of(rows, [source]).are_plain
    ]
    assert len(sources) > 100
    expressions = expressions_of(rows, sources)
    by_arrow, (by_spark,) = expressions.added(rows), evaluated_by_spark(spark, expressions, [rows])
    for name, source in [*zip(expressions.results, sources, strict=True), (FAULT, "the reasons")]:
        assert shown(by_arrow[name]) == shown(by_spark[name]), source


@pytest.mark.parametrize("where", ["twice > 1 OR flag", "said", "tiny", "NOT said"])
def test_rows_are_filtered_and_rejected_as_by_spark(spark, where):
    rows = random_rows(random.Random(0))
    rows = rows.append_column(FAULT, pa.array(["MALFORMED:0:", None, None] * 50))
    derive = {"twice": "if(u.p > 1, i * 2, 0)", "i": "twice + i", "same": "who"}
    expressions = expressions_of(rows, ["written > i"], derive=derive, where=where)
    (by_spark,) = evaluated_by_spark(spark, expressions, [rows])
    for name in (*expressions.results, FAULT):
        assert shown(expressions.added(rows)[name]) == shown(by_spark[name]), name


def test_text_becomes_the_number_or_the_truth_that_spark_would_cast_it_to(spark):
    texts = pa.array([*WRITTEN, ".5", "5.", "-0", "1e-19", "5e-19", "9" * 20, "9" * 21, "inf", "1e999", " Yes", "F"])
    frame = configure(spark, Logs(path="any")).createDataFrame(pa.table({"a": plain_numbers(texts, None), "b": texts}))
    cast = frame.select(sql.col("a").cast("decimal(38,18)"), sql.col("b").cast("boolean")).toArrow()
    assert converted("number", None, texts).to_pylist() == cast["a"].to_pylist()
    assert as_truths(texts).to_pylist() == cast["b"].to_pylist()


def test_a_spec_with_plain_expressions_starts_no_spark(tmp_path):
    rows = [
        *numbered(8, cap=5, agent="Firefox"),
        *numbered(1, cap=5, agent="GoogleBot"),
        *numbered(1, cap=5, agent="", n="x"),
    ]
    logs = {"path": write(tmp_path / "a.csv", rows), "derive": {"like": "n >= cap"}}
    logs["where"] = "coalesce(agent, '') NOT ILIKE '%bot%'"
    labels = {"early": "n BETWEEN 1 AND 2 OR user IN ('u4')", "late": "like AND clicked = 1"}
    spec = make_spec(logs=logs, labels=labels, weight="if(like, 2, 1)", features={"categorical": ["agent"]})
    preview = Preview.of(spec, DAY, None)
    assert preview.label_rates() == {"early": 3 / 8, "late": 3 / 8}
    assert preview.tally.filtered == 1
    assert by_message(preview.tally.rejected) == {"n is not a number": 1}


@pytest.mark.usefixtures("spark")
@pytest.mark.parametrize("condition", ["n > {}", "abs(cast(n AS int)) > {}"])
def test_two_hundred_labels_may_be_conditions(tmp_path, condition):
    labels = {f"over{at}": condition.format(at) for at in range(200)}
    logs = {"path": write(tmp_path / "a.csv", numbered(200))}
    rows, _ = previewed(logs=logs, labels=labels, features={"categorical": ["user"]})
    assert [sum(row[name] for row in rows) for name in labels] == list(range(199, -1, -1))


@pytest.mark.usefixtures("spark")
def test_sql_that_only_spark_can_parse_is_refused_until_it_is_quoted(tmp_path):
    sections = {"logs": {"path": write(tmp_path / "a.csv", numbered(2, any="1.5"))}, "features": {"numeric": ["n"]}}
    with pytest.raises(InputError, match=r"how the label click uses its columns.* backticks"):
        previewed(labels={"click": "any > 1"}, **sections)
    assert [row["click"] for row in previewed(labels={"click": "`any` > 1"}, **sections)[0]] == [1, 1]


@pytest.mark.usefixtures("spark")
def test_a_key_that_has_lost_digits_rejects_its_row_though_spark_never_sees_it(tmp_path):
    joins = [{"path": write(tmp_path / "t.csv", [{"key": 1, "brand": "b"}]), "key": "key"}]
    path = write(tmp_path / "a.parquet", [*numbered(20_000, key=1.0), *numbered(1, key=2.0**60)])
    logs = {"path": path, "joins": joins, "where": "abs(n) >= 0"}
    _, rejected = previewed(logs=logs, features={"categorical": ["brand"], "numeric": ["n"]})
    assert rejected == {"key is an id that has lost digits as a float": 1}


@pytest.mark.usefixtures("spark")
def test_a_subquery_leaves_each_row_its_own_values(settings, tmp_path):
    logs = {"path": write(tmp_path / "a.parquet", numbered(50))}
    logs["where"] = "n IN (SELECT /*+ MERGE(r) */ id * 7 % 50 FROM range(30) r)"
    (manifest,) = run(settings, logs=logs, features={"numeric": ["n"]})
    assert {row["numbers"][0] for row in rows_of(settings, *manifest.slices)} == {n * 7 % 50 for n in range(30)}
