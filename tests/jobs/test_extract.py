import gzip
import json
import math
from dataclasses import replace
from datetime import timedelta

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from freshrank.errors import InputError
from freshrank.logs import parts
from freshrank.periods import shifted
from freshrank.settings import Settings
from freshrank_jobs.cli.overrides import decide
from freshrank_jobs.context import Context
from freshrank_jobs.extract import scan, slices
from freshrank_jobs.stages.runner import run_stage
from tests.builders import DAY, make_spec
from tests.jobs.extracting import NOON, SIMPLE, numbered, rows_of, run, write
from tests.stock_reader import key_of

pytestmark = pytest.mark.usefixtures("spark")


@pytest.mark.parametrize("extension", ["parquet", "csv", "jsonl"])
def test_every_format_gives_the_documented_records(settings, tmp_path, extension):
    logs = [
        {"n": 0, "user.id": 2**63 - 1, "item": "007", "price": 1.5, "tags": ["a", 'b,"c"'], "dwell": 0.5, "at": NOON},
        {"n": 1, "user.id": None, "item": "", "price": None, "tags": [], "dwell": 0.0, "at": NOON},
        {"n": 2, "user.id": 42, "item": "é", "price": -2.0, "tags": ["a", None], "dwell": 7.0, "at": NOON},
        {"n": 3, "user.id": 42, "item": None, "price": 0.0, "tags": None, "dwell": 0.0, "at": NOON},
    ]
    items = write(tmp_path / "items.csv", [{"item": "007", "brand": "Acme"}, {"item": "7", "brand": "Wrong"}])
    (manifest,) = run(
        settings,
        logs={
            "path": write(tmp_path / f"a [b].{extension}", logs),
            "time": "at",
            "joins": [{"path": items, "key": "item"}],
        },
        labels={"read": "dwell > 0", "long": "dwell >= 5 AND item IS NOT NULL"},
        group="user.id",
        features={"categorical": ["user.id", "item", "brand"], "numeric": ["n", "price"], "multi": {"tags": {}}},
    )
    rows = sorted(rows_of(settings, *manifest.slices), key=lambda row: row["numbers"][0])
    expected = [("9223372036854775807", "007", "Acme"), ("", "", ""), ("42", "é", ""), ("42", "", "")]
    assert [row["singles"] for row in rows] == [list(map(key_of, ("user.id", "item", "brand"), r)) for r in expected]
    assert [row["lists"][0] for row in rows] == [
        [key_of("tags", t) for t in r] for r in (["a", 'b,"c"'], [], ["a"], [])
    ]
    np.testing.assert_equal([row["numbers"][1] for row in rows], [1.5, math.nan, -2, 0])
    assert [row["labels"] for row in rows] == [[1, 0], [0, 0], [1, 1], [0, 0]]
    assert rows[2]["group"] == rows[3]["group"] != rows[0]["group"]


@pytest.mark.parametrize("extension", ["parquet", "csv"])
def test_vectors_weights_and_capped_lists(settings, tmp_path, extension):
    good = [([0.5, -1.0], 2), (None, 0), ([], 1)] + [([1.0, 2.0], 1)] * 20
    rows = [
        {
            "n": n,
            "v": vector if extension == "parquet" else str(vector or ""),
            "w": weight,
            "tags": "|a||b|c",
            "clicked": 1,
        }
        for n, (vector, weight) in enumerate([*good, ([1.0], 1), ([1.0, 2.0], -1)])
    ]
    write(tmp_path / f"{DAY}.{extension}", rows)
    features = {"numeric": ["n"], "vectors": {"v": 2}, "multi": {"tags": {"max_length": 2}}}
    (manifest,) = run(settings, logs={"path": f"{tmp_path}/{{day}}.{extension}"}, weight="w / 4", features=features)
    found = sorted(rows_of(settings, *manifest.slices), key=lambda row: row["numbers"][0])[:3]
    np.testing.assert_equal([row["numbers"][1:] for row in found], [[0.5, -1], [math.nan] * 2, [math.nan] * 2])
    assert [row["weight"] for row in found] == [0.5, 0, 0.25]
    assert found[0]["lists"] == [[key_of("tags", "a"), key_of("tags", "b")]]
    assert manifest.rejected == {"v is not a list of 2 numbers": 1, "the weight is not a number from 0 to 1e9": 1}


def test_a_whole_float_is_the_same_id_as_the_integer(settings, tmp_path):
    write(
        tmp_path / f"{DAY}.parquet", [{"user": user, "n": n, "clicked": 1} for n, user in enumerate([42.0, 1e15, 0.5])]
    )
    (manifest,) = run(settings, logs={"path": f"{tmp_path}/{{day}}.parquet"}, **SIMPLE)
    found = {row["singles"][0] for row in rows_of(settings, *manifest.slices)}
    assert found == {key_of("user", text) for text in ("42", "1000000000000000", "0.5")}


@pytest.mark.parametrize("timed", [True, False])
def test_slices_follow_time_or_else_file_order_and_are_shuffled_inside(settings, tmp_path, monkeypatch, timed):
    monkeypatch.setattr(scan, "SHARD_VALUES", 2500)
    rows = [row | {"at": NOON + timedelta(seconds=row["n"])} for row in numbered(4000)]
    rows = rows[::-1] if timed else rows
    write(tmp_path / f"{DAY}/part-0.csv", rows[:1000])
    write(tmp_path / f"{DAY}/part-1.csv", rows[1000:])
    (manifest,) = run(settings, logs={"path": f"{tmp_path}/{{day}}", "time": "at" if timed else None}, **SIMPLE)
    slices = [[row["numbers"][0] for row in rows_of(settings, part)] for part in manifest.slices]
    assert [n for part in slices for n in sorted(part)] == list(range(4000))
    assert len(slices) == 20
    assert all(80 < len(part) < 400 and abs(np.corrcoef(part, range(len(part)))[0, 1]) < 0.4 for part in slices)
    assert len(manifest.slices[0].shards) == 2
    assert len({row["id"] for row in rows_of(settings, *manifest.slices)}) == 4000


@pytest.mark.parametrize(
    ("late", "early", "options"),
    [
        ("2026-03-10 23:59:59", "2026-03-11T00:00:00", {}),
        ("2026-03-11T03:59:59Z", "2026-03-11T04:00:00Z", {"timezone": "America/New_York"}),
        (1773187199, 1773187200000, {}),
        ("10/03/2026 23:59", "11/03/2026 00:00", {"time_format": "dd/MM/yyyy HH:mm"}),
    ],
)
def test_days_are_cut_from_the_time_column_and_later_days_are_not_read(settings, tmp_path, late, early, options):
    path = write(tmp_path / "log.csv", numbered(3, at=late) + numbered(5, at=early))
    manifests = run(settings, logs={"path": path, "time": "at", **options}, **SIMPLE)
    assert [(manifest.day, manifest.kept) for manifest in manifests] == [(DAY, 3)]


def test_rows_without_a_time_are_weighed_against_the_whole_log_when_only_one_day_is_read(settings, tmp_path):
    rows = [row for back in range(5) for row in [*numbered(19, at=shifted(DAY, -back)), *numbered(1, at="never")]]
    logs = {"path": write(tmp_path / "log.csv", rows), "time": "at"}
    assert [manifest.kept for manifest in run(settings, logs=logs, train={"history": "1d"}, **SIMPLE)] == [19]


def test_an_earlier_day_whose_ids_have_lost_digits_stops_runs_until_it_is_excluded(settings, tmp_path):
    rows = numbered(5, at=shifted(DAY, -1), user="1.23457E+12") + numbered(5, at=DAY)
    sections = {"logs": {"path": write(tmp_path / "log.csv", rows), "time": "at"}, **SIMPLE}
    with pytest.raises(InputError, match=r"lost digits.* `freshrank exclude`"):
        run(settings, **sections)
    decide(settings, make_spec(**sections), "exclude", (shifted(DAY, -1),) * 2, "ann", "saved by a spreadsheet")
    assert run(settings, **sections)[-1].kept == 5


def test_unusable_rows_are_counted_by_reason(settings, tmp_path):
    lines = ["u::1::1"] * 40 + ["u::NA::no", "u::abc::1", "u::1::2", "u::1::maybe", "u::1"]
    (tmp_path / DAY).write_text("\n".join(lines))
    logs = {"path": f"{tmp_path}/{{day}}", "format": "csv", "delimiter": "::", "columns": ["user", "n", "clicked"]}
    (manifest,) = run(settings, logs=logs, **SIMPLE)
    assert (manifest.read_rows, manifest.kept) == (45, 41)
    assert manifest.rejected == {
        "n is not a number": 1,
        "the label click is not true or false": 2,
        "the line is malformed": 1,
    }


def test_only_changed_days_get_a_new_revision_and_it_keeps_the_boundaries(settings, tmp_path):
    def deliver(day, count):
        write(tmp_path / f"{day}.csv", [row | {"at": NOON + timedelta(seconds=row["n"])} for row in numbered(count)])

    logs, before = {"path": f"{tmp_path}/{{day}}.csv", "time": "at"}, shifted(DAY, -1)
    deliver("2025-01-01", 5)
    deliver(before, 10)
    deliver(DAY, 1000)
    first = run(settings, logs=logs, train={"history": "30d"}, **SIMPLE)
    deliver(before, 10)
    deliver(DAY, 1500)
    second = run(settings, logs=logs, train={"history": "30d"}, **SIMPLE)
    assert (len(first), second[0]) == (2, first[0])
    assert second[1].revision != first[1].revision
    sizes = [[part.rows for part in manifests[1].slices] for manifests in (first, second)]
    assert (sizes[1][:10], sum(sizes[1][10:])) == (sizes[0], 500)
    assert len(sizes[1]) > 12
    assert len(rows_of(settings, *first[1].slices)) == 1000


@pytest.mark.parametrize(
    ("logs", "sections", "message"),
    [
        ({}, {"features": {"categorical": ["usr"]}}, "no column 'usr' in .*log.csv. Did you mean 'user'"),
        ({}, {"labels": {"click": "clicks"}}, "no column 'clicks' .* Did you mean 'clicked'"),
        ({}, {"labels": {"click": "clicks > 0"}}, "no column 'clicks' .* Did you mean 'clicked'"),
        ({}, {"labels": {"click": "abs(clicks) > 0"}}, r"label click \(abs\(clicks\) > 0\) does not work .*`clicks`"),
        ({}, {"labels": {"click": "clicked >"}}, "does not work .*Syntax error"),
        (
            {},
            {"labels": {"click": "n + 1"}, "gate": {"trusted": ["n"]}},
            "19 of the 20 rows of 2026-03-10 are unusable.* not true or false",
        ),
        ({}, {"features": {"numeric": ["user"]}}, "user is not a number in 20"),
        ({}, {"day": "2026-03-12"}, "no logs for 2026-03-12 .* from 2026-03-10 to 2026-03-10"),
        ({"time": "user"}, {}, "user is not a time in 20"),
        ({"time_format": "qqqqqqq"}, {}, "not a Spark datetime pattern"),
        ({"delimiter": ";"}, {}, "Check `format` and `delimiter`"),
        ({"where": "n < 0"}, {}, "keeps none of the 20 rows"),
        ({"where": "n + 1"}, {}, r"logs.where .* Make it true or false"),
        ({"derive": {"m": "abs(nn)"}}, {}, r"derived column m \(abs\(nn\)\) does not work"),
        ({"sql": "DROP VIEW logs"}, {}, "logs.sql does not work"),
        ({"sql": "SELECT n, * FROM logs"}, {}, "two columns of one name"),
        (
            {},
            {"labels": {"click": "n % 3 - 1"}, "gate": {"trusted": ["n"]}},
            "0 in some rows of 2026-03-10 and -1 in others",
        ),
        ({"format": "parquet"}, {}, "Cannot read .*log.csv as parquet"),
        ({"format": "jsonl"}, {}, "Found no columns"),
        ({"joins": [{"key": "user"}]}, {}, "rows whose user is 'u.', and a join would repeat"),
    ],
)
def test_wrong_input_is_explained_and_publishes_nothing(settings, tmp_path, logs, sections, message):
    path = write(tmp_path / "log.csv", numbered(20, at=NOON))
    joins = [join | {"path": path} for join in logs.get("joins", [])]
    with pytest.raises(InputError, match=message) as caught:
        run(settings, logs={"path": path, "time": "at", **logs, "joins": joins}, **SIMPLE | sections)
    assert "\n" not in str(caught.value)
    assert not (settings.storage / "shop/records").exists()


def test_a_huge_day_has_more_slices_so_that_less_can_be_held_out(settings, tmp_path, monkeypatch):
    monkeypatch.setattr(slices, "LARGE_SLICE_ROWS", 100)
    monkeypatch.setattr(slices, "MAX_SLICES", 30)
    write(tmp_path / f"{DAY}/a.csv", numbered(4000))
    (manifest,) = run(settings, logs={"path": f"{tmp_path}/{{day}}"}, **SIMPLE)
    parts = [sorted(row["numbers"][0] for row in rows_of(settings, part)) for part in manifest.slices]
    assert len(parts) == 30
    assert [n for part in parts for n in part] == list(range(4000))


def test_a_file_that_arrives_late_moves_no_row_to_another_slice(settings, tmp_path):
    logs = {"path": f"{tmp_path}/{{day}}"}
    write(tmp_path / f"{DAY}/a.csv", numbered(1000))
    (first,) = run(settings, logs=logs, **SIMPLE)
    write(tmp_path / f"{DAY}/b.csv", numbered(3000))
    (second,) = run(settings, logs=logs, **SIMPLE)
    assert [part.rows for part in second.slices[:10]] == [part.rows for part in first.slices]
    assert len(second.slices) > 20


def test_each_csv_file_is_read_by_its_own_header(settings, tmp_path):
    (tmp_path / DAY).mkdir()
    (tmp_path / f"{DAY}/a.csv").write_text(",user,n,clicked\n0,ann,1,0\n")
    (tmp_path / f"{DAY}/b.csv.gz").write_bytes(gzip.compress(b"clicked,n,user\n1,2,bob\n"))
    (manifest,) = run(settings, logs={"path": f"{tmp_path}/{{day}}"}, **SIMPLE)
    found = sorted((row["numbers"], row["singles"], row["labels"]) for row in rows_of(settings, *manifest.slices))
    assert found == [([1], [key_of("user", "ann")], [0]), ([2], [key_of("user", "bob")], [1])]


def test_a_damaged_log_file_is_named(settings, tmp_path):
    for name in ("a", "b"):
        write(tmp_path / f"{DAY}/{name}.parquet", numbered(20))
    damaged = tmp_path / f"{DAY}/b.parquet"
    damaged.write_bytes(damaged.read_bytes()[:-50])
    with pytest.raises(InputError, match=r"b\.parquet"):
        run(settings, logs={"path": f"{tmp_path}/{{day}}"}, **SIMPLE)


@pytest.mark.parametrize(("time", "name", "first_index"), [("at", "a", 0), ("at", "z", 0), (None, "z", 10_000)])
def test_a_day_written_again_under_another_name_is_placed_by_time_or_cut_anew(
    settings, tmp_path, time, name, first_index
):
    logs = {"path": f"{tmp_path}/{{day}}", "time": time}
    rows = [row | {"at": NOON + timedelta(seconds=row["n"])} for row in numbered(1000)]
    write(tmp_path / f"{DAY}/m.csv", rows)
    (first,) = run(settings, logs=logs, **SIMPLE)
    (tmp_path / f"{DAY}/m.csv").unlink()
    write(tmp_path / f"{DAY}/{name}.csv", [row | {"user": "corrected"} for row in rows])
    (second,) = run(settings, logs=logs, **SIMPLE)
    assert [part.index - first_index for part in second.slices] == list(range(10))
    if time:
        moved = np.cumsum([part.rows for part in second.slices]) - np.cumsum([part.rows for part in first.slices])
        assert moved.tolist() == [1] * 9 + [0]


AWKWARD = pa.table(
    {
        "n": np.arange(3000),
        "big": pa.array([-(2**63), None, 2**63 - 1] * 1000),
        "small": pa.array(np.arange(3000) // 10 - 100, pa.int16()),
        "unsigned": pa.array([2**32 - 1, 0] * 1500, pa.uint32()),
        "text": pa.array(["é", "", None, "007"] * 750).dictionary_encode(),
        "tags": pa.array(["a|b", None, "|c"] * 1000, pa.string_view()),
        "dwell": pa.array(np.arange(3000), pa.duration("ms")),
        "double": [1e300, None, -0.1, math.nan, 2**53 + 2.0] * 600,
        "clicked": [0, 1, 1, 0, 0] * 599 + [7] * 5,
    }
)


@pytest.mark.parametrize("joined", [False, True])
def test_rows_give_the_same_records_whether_or_not_they_pass_through_spark(settings, tmp_path, monkeypatch, joined):
    folder = tmp_path / "a b%20+é" / DAY
    folder.mkdir(parents=True)
    pq.write_table(AWKWARD.slice(0, 2000), folder / "a.parquet", row_group_size=300)
    pq.write_table(AWKWARD.slice(2000).drop_columns("small"), folder / "b.parquet")
    monkeypatch.setattr(parts, "SPLIT_BYTES", 8000)
    joins = [{"path": write(tmp_path / "t.csv", [{"text": "007", "name": "Bond"}]), "key": "text"}] * joined
    features = {
        "categorical": ["big", "small", "unsigned", "text", *["name"] * joined],
        "numeric": ["n", "double", "dwell"],
        "multi": {"tags": {}},
        "crosses": [["big", "text"]],
    }

    def extracted(home, **shaping):
        apart, logs = Settings(home=tmp_path / home), {"path": f"{folder.parent}/{{day}}", "joins": joins, **shaping}
        (manifest,) = run(apart, logs=logs, features=features)
        return sorted((row | {"id": None} for row in rows_of(apart, *manifest.slices)), key=lambda r: r["numbers"][0])

    direct = extracted("direct")
    assert len(direct) == 2995
    np.testing.assert_equal(extracted("derived", derive={name: name for name in AWKWARD.column_names}), direct)


def test_a_change_in_one_file_makes_a_new_revision(settings, tmp_path):
    def deliver(user):
        write(tmp_path / f"{DAY}/b.parquet", numbered(20, user=user))
        return run(settings, logs={"path": f"{tmp_path}/{{day}}"}, **SIMPLE)[0].revision

    write(tmp_path / f"{DAY}/a.parquet", numbered(20, user=1))
    assert deliver(7) == deliver(7) != deliver(8)


def test_joined_values_that_change_places_make_a_new_revision(settings, tmp_path):
    write(tmp_path / f"{DAY}.parquet", [{"user": user, "clicked": 1} for user in "ab"])

    def revision(brands):
        table = write(tmp_path / "t.csv", [{"user": u, "brand": b} for u, b in zip("ab", brands, strict=True)])
        logs = {"path": f"{tmp_path}/{{day}}.parquet", "joins": [{"path": table, "key": "user"}]}
        return run(settings, logs=logs, features={"categorical": ["user", "brand"]})[0].revision

    assert revision("XY") != revision("YX")


def test_a_segment_need_not_be_a_feature_and_missing_values_are_counted(settings, tmp_path):
    logs = [
        row | {"app.os": [7.0, 7.0, None, 8.5][row["n"] % 4], "tags": ["a"] * (row["n"] % 2)} for row in numbered(20)
    ]
    logs[0]["user"] = None
    features = {"categorical": ["user"], "multi": {"tags": {}}}
    write(tmp_path / f"{DAY}.parquet", logs)
    (manifest,) = run(settings, logs={"path": f"{tmp_path}/{{day}}.parquet"}, features=features, segments=["app.os"])
    ((shard,),) = (part.shards for part in manifest.slices)
    assert (shard.segments, shard.missing) == ([{"7": 10, "": 5, "8.5": 5}], [1, 10])
    assert [row["segments"] for row in rows_of(settings, *manifest.slices)].count([key_of("_segment", "7")]) == 10


def test_a_broken_earlier_day_stops_runs_only_until_it_is_excluded_and_is_learnt_once_it_is_back(settings, tmp_path):
    days = [shifted(DAY, offset) for offset in (-2, -1, 0)]
    for day in days:
        write(tmp_path / f"{day}.parquet", numbered(2000, user=day))
    broken, sections = tmp_path / f"{days[1]}.parquet", {"logs": {"path": f"{tmp_path}/{{day}}.parquet"}, **SIMPLE}
    whole, spec = broken.read_bytes(), make_spec(**sections)
    broken.write_bytes(whole[:-50])
    with pytest.raises(InputError, match=rf"{days[1]}\.parquet.* `freshrank exclude`"):
        run(settings, **sections)
    decide(settings, spec, "exclude", (days[1], days[1]), "ann", "cut short")
    context = Context(settings, spec, DAY, is_backtest=True)
    for stage in ("extract", "check", "plan"):
        context = replace(context, source=run_stage(stage, context))
    assert context.run().plan.coverage.skipped == {days[1]: "quarantine"}
    broken.write_bytes(whole)
    decide(settings, spec, "readmit", (days[1], days[1]), "ann", "delivered again")
    assert [manifest.day for manifest in run(settings, **sections)] == days


@pytest.mark.parametrize("extension", ["parquet", "csv"])
def test_a_list_that_is_too_long_is_a_rejected_row_with_its_day_and_file(settings, tmp_path, extension):
    lengths = [10_001, 10_000, *[2] * 20]
    log = write(tmp_path / f"{DAY}.{extension}", [{"tags": "|".join("a" * count), "clicked": 1} for count in lengths])
    (manifest,) = run(settings, logs={"path": log.replace(DAY, "{day}")}, features={"multi": {"tags": {}}})
    assert manifest.kept == 21
    assert manifest.rejected == {"tags has over 10,000 items": 1}
    (aside,) = (settings.storage / "shop/rejected").iterdir()
    assert json.loads(aside.read_text()).items() >= {"day": DAY, "file": log}.items()
