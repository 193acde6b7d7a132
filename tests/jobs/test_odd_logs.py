"""Logs that are easy to misread. Each is read right, or its rows are rejected, or it is refused with the cause."""

import json
import uuid
from datetime import datetime

import fastavro
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from freshrank.errors import InputError
from freshrank.logs.times import as_micros
from freshrank.spec.logs import Logs
from freshrank_jobs.cli.check import check_spec
from tests.builders import DAY, make_spec
from tests.jobs.extracting import NOON, SIMPLE, numbered, previewed, rows_of, run, write

ID, TAGS = {"categorical": ["x"]}, {"multi": {"x": {}}}


def seen(tmp_path, *parts, features=ID, **logs):
    """Save each part, which is the column x or a whole file, and return x as the model gets it."""
    for at, part in enumerate(parts):
        if isinstance(part, str | bytes):
            (tmp_path / f"part-{at}").write_bytes(part.encode() if isinstance(part, str) else part)
        else:
            pq.write_table(pa.table({"x": part, "clicked": [1] * len(part)}), tmp_path / f"part-{at}")
    rows, rejected = previewed(logs={"path": str(tmp_path), **logs}, features=features)
    return [next(iter(row.values())) for row in rows], rejected


def lines(*values, end="\n"):
    return "".join(json.dumps({"x": value, "clicked": 1}) + end for value in values)


def test_every_object_on_a_line_is_read_and_what_follows_them_is_counted(tmp_path):
    text = lines(1, 2, end="") + "\n" + lines(3, 4, end=", ") + "\n" + lines(5, end=' {"x": 6, "cli\n') + "null\n"
    assert seen(tmp_path, text) == (["1", "2", "3", "4", "5"], {"the line is malformed": 2})


def test_check_counts_a_line_nested_100_000_deep_as_one_unusable_row(settings, tmp_path, capsys):
    (path := tmp_path / "log").write_text(lines(1, 2) + '{"x": ' + "[" * 100_000 + "]" * 100_000 + "}\n")
    check_spec(settings, make_spec(logs={"path": str(path)}, features=ID), DAY)
    assert "2 kept, 0 filtered, 1 unusable" in capsys.readouterr().out


def test_a_stray_row_does_not_change_a_fields_shape(tmp_path):
    text = lines({"os": "a"}, [], {"os": "b"}, "", {"os": 7}, "c", {"os": ["d"]}, {"os": "e"})
    found = seen(tmp_path, text, features={"categorical": ["x.os"]})
    assert found == (["a", None, "b", None, "7", "e"], {"x has another shape than in other rows": 2})


@pytest.mark.parametrize(
    "other",
    [pa.nulls(1), pa.array([[]], pa.list_(pa.null())), pa.array([None], pa.float64()), lines(None), lines({})],
    ids=str,
)
@pytest.mark.parametrize("where", [None, "clicked = 1 OR size(x) > 0"])
def test_a_list_stays_a_list_beside_a_part_that_has_none(tmp_path, other, where, request):
    if where:
        request.getfixturevalue("spark")
    found, _ = seen(tmp_path, other, pa.array([["a", "b"]]), features=TAGS, where=where)
    assert [tags or "" for tags in found] == ["", "a|b"]


@pytest.mark.parametrize(
    ("text", "ids"),
    [
        ("['a', \"b'c\", 'd, e']", "a|b'c|d, e"),
        ('["\\u00e9", null, 2.0]', "é|2"),
        ("['a' 'b']", "a|b"),
        ("[ 1.  2.]", "1|2"),
        ("[a, b c]", "a|b c"),
        ("[]", ""),
        ("[New York]", "New York"),
        ("[a, NULL]", "a"),
        ("[np.int64(1), np.str_('a')]", "1|a"),
        ("[a]|[b]", "[a]|[b]"),
        ("1.2345601E7|3.0", "12345601|3"),
    ],
)
def test_a_list_in_text_is_read_as_its_writer_meant(tmp_path, text, ids):
    assert seen(tmp_path, [text], features=TAGS) == ([ids], {})


def test_a_list_that_was_cut_short_or_is_nested_is_rejected(tmp_path):
    found = seen(tmp_path, ["[1 2 ... 9]", "[[1], [2]]", "[1.23456789e+09]", *"abcd"], features=TAGS)
    assert found == (list("abcd"), {"x is not a list": 3})


@pytest.mark.parametrize(
    ("values", "text"),
    [
        (pa.array([2**64 - 1], pa.uint64()), "18446744073709551615"),
        (pa.array([42]).cast(pa.decimal128(30, 10)), "42"),
        (pa.array([2.0**53]), "9007199254740992"),
        (pa.array([b"plain"]), "plain"),
        (pa.array([b"\xff\x00\x10"]), "ff0010"),
        (pa.array([uuid.UUID(int=5).bytes], pa.uuid()), "00000000-0000-0000-0000-000000000005"),
        (pa.array(["1.5E3"]), "1500"),
        (pa.array(["12e45678"]), "12e45678"),
        (pa.array([True]), "true"),
    ],
    ids=lambda value: str(getattr(value, "type", value)),
)
def test_an_id_has_one_text_alone_and_in_a_list(tmp_path, values, text):
    listed = pa.ListArray.from_arrays([0, 1], values)
    assert seen(tmp_path, values) == seen(tmp_path, listed, features=TAGS) == ([text], {})


@pytest.mark.parametrize(
    "part",
    [[1e18 + 2**20], pa.array([2.0**25], pa.float32()), ["1.23457E+12"], ["1.0000000000000512E18"], lines(1e18)],
    ids=str,
)
def test_an_id_that_has_lost_digits_is_refused_even_among_sound_ones(tmp_path, part):
    with pytest.raises(InputError, match=r"x is an id that has lost digits .*part-1 has"):
        seen(tmp_path, list(range(100)), part)


def test_a_column_that_is_not_used_may_be_of_any_type_and_a_part_may_have_no_columns(tmp_path):
    odd = {"half": pa.array([0.5]).cast(pa.float16()), "clock": pa.array([5], pa.time64("ns")), "never": pa.nulls(1)}
    pq.write_table(pa.table({"x": ["a"], "clicked": [1]} | odd), tmp_path / "a")
    pq.write_table(pa.table({}), tmp_path / "b")
    assert seen(tmp_path) == (["a"], {})


def test_folders_give_their_partition_columns(tmp_path):
    table = pa.table({"x": ["a/b c", None, "7"], "clicked": [1, 1, 1]})
    pq.write_to_dataset(table, tmp_path, ["x"])
    assert sorted(seen(tmp_path)[0], key=str) == ["7", None, "a/b c"]


def test_quotes_may_be_escaped_by_backslashes(tmp_path):
    text = 'clicked,x\n1,"{\\"a\\":1,\\"b\\":\\"c\\"}"\n1,"d\\\\e \\"f\\""\n'
    assert seen(tmp_path, text) == (['{"a":1,"b":"c"}', 'd\\e "f"'], {})


def test_a_quoted_line_break_is_seen_anywhere_in_a_file(tmp_path):
    found, rejected = seen(tmp_path, "x,clicked\n" + "a,1\n" * 2000 + '"b\nc",1\n')
    assert (len(found), found[-1], rejected) == (2001, "b\nc", {})


def test_text_in_another_script_is_refused_until_its_encoding_is_named(tmp_path):
    words = ["北京市朝阳区", "上海市浦东新区", "手机配件", "女装连衣裙", "家用电器"]
    content = ("x,clicked\n" + "".join(f"{word},1\n" for word in words)).encode("gbk")
    with pytest.raises(InputError, match=r"Name its encoding .* gb18030"):
        seen(tmp_path, content)
    assert seen(tmp_path, content, encoding="gb18030") == (words, {})


@pytest.mark.parametrize("word", ["PROMOÇÃO", "ÄÖÜ", "GRÖßE", "“x”", "€ £ °", "générés", "Hääyö", "€€€€", "••••"])
def test_one_word_in_latin_1_is_read(tmp_path, word):
    assert seen(tmp_path, f"x,clicked\n{word},1\n".encode("cp1252")) == ([word], {})


@pytest.mark.parametrize(("word", "encoding"), [("北京市", "gbk"), ("Москва", "cp1251"), ("東京都", "shift_jis")])
def test_one_word_in_another_script_among_many_rows_is_not_taken_for_latin_1(tmp_path, word, encoding):
    with pytest.raises(InputError, match="Name its encoding"):
        seen(tmp_path, ("x,clicked\n" + "Home,1\n" * 500 + f"{word},1\n").encode(encoding))


def test_avro_may_nest_uuids_and_unions(tmp_path):
    kinds = {"a": {"type": "string", "logicalType": "uuid"}, "b": ["null", "long", "string"]}
    kinds["c"] = {"type": "fixed", "name": "raw", "size": 16, "logicalType": "uuid"}
    inner = {"type": "record", "name": "inner", "fields": [{"name": n, "type": kind} for n, kind in kinds.items()]}
    fields, own = [{"name": "x", "type": inner}, {"name": "clicked", "type": "int"}], uuid.UUID(int=5)
    with (path := tmp_path / "log").open("wb") as file:
        row = {"x": {"a": own, "b": 7, "c": own.bytes}, "clicked": 1}
        fastavro.writer(file, {"type": "record", "name": "row", "fields": fields}, [row])
    (row,), _ = previewed(logs={"path": str(path)}, features={"categorical": ["x.a", "x.b", "x.c"]})
    assert list(row.values()) == [str(own), "7", str(own), 1]


def test_a_folder_that_the_path_spells_out_is_no_column(tmp_path):
    write(tmp_path / f"x=prod/{DAY}/a.csv", numbered(1))
    assert previewed(logs={"path": f"{tmp_path}/x=*/{{day}}"}, features=ID)[0][0]["x"] == "prod"
    with pytest.raises(InputError, match="no column 'x'"):
        previewed(logs={"path": f"{tmp_path}/x=prod/{{day}}"}, features=ID)


@pytest.mark.usefixtures("spark")
def test_numbers_in_text_are_numbers_and_text_stays_text_wherever_an_expression_has_them(tmp_path):
    columns = {"who": [42, 7, "guest"], "v": ["1.10", "2", "3"], "scores": [[10, 9], [1.5], []], "clicked": [1, 1, 0]}
    columns |= {"u": [{"p": 1.5, "q": 10}, {"p": 0.5, "q": 0}, {"p": 9, "q": 10}], "flag": ["true", None, "false"]}
    expected = {
        "u.p > 1": ["true", "false", "true"],
        "u.p > u.q": ["false", "true", "false"],
        "array_max(scores)": ["10", "1.5", None],
        "scores[0] > 1": ["true", "true", None],
        "max(u.q) OVER () + 1": ["11"] * 3,
        "coalesce(u.p, 0) > 1": ["true", "false", "true"],
        "(CASE WHEN flag THEN u.p ELSE 0 END) > 1": ["true", "false", "false"],
        "coalesce(flag, false)": ["true", "false", "false"],
        "coalesce(who, '') NOT IN ('7', 'bot')": ["true", "false", "true"],
        "CASE who WHEN 'guest' THEN 0 ELSE 1 END": ["1", "1", "0"],
        "CASE WHEN clicked = 1 THEN v ELSE who END": ["1.10", "2", "guest"],
        "if(u.p > 1, v, 'none')": ["1.10", "none", "3"],
    }
    path = write(
        tmp_path / "a.jsonl", [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    )
    derive = {f"d{at}": source for at, source in enumerate(expected)}
    sections = {"features": {"categorical": list(derive)}, "gate": {"trusted": list(derive)}}
    rows, rejected = previewed(logs={"path": path, "derive": derive}, **sections)
    assert ({source: [row[name] for row in rows] for name, source in derive.items()}, rejected) == (expected, {})


def test_a_bad_byte_costs_only_its_own_row(tmp_path):
    content = "x,clicked\né,1\nü,1\n".encode() + b"a\xff,1\n"
    assert seen(tmp_path, content, encoding="utf-8") == (["é", "ü"], {"the line is not in the file's encoding": 1})


@pytest.mark.parametrize(("content", "message"), [("x,clicked\n", "has columns, but no rows"), ('[{"x": 1}]', "jq -c")])
def test_a_file_without_rows_of_its_own_says_so(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        seen(tmp_path, content)


@pytest.mark.parametrize(
    ("value", "time_format"),
    [
        (pa.array([datetime(2026, 3, 10, 5)], pa.timestamp("ns")), None),
        (pa.array([datetime(2026, 3, 10, 5)], pa.timestamp("ms")), None),
        (pa.array([NOON], pa.timestamp("ns", "Asia/Tokyo")), None),
        (pa.array(["2026-03-10 05:00"]), None),
        (pa.array([46091 + 5 / 24]), "spreadsheet"),
    ],
    ids=str,
)
def test_a_time_without_a_zone_is_local(value, time_format):
    logs = Logs(path="any", time="at", time_format=time_format, timezone="America/Los_Angeles")
    assert as_micros(value, logs).tolist() == [NOON.timestamp() * 1e6]


@pytest.mark.parametrize("written", [20260310120000, 202603101200, 20260310, 26031012, 46091.5])
def test_a_date_in_digits_is_not_taken_for_an_epoch(tmp_path, written):
    with pytest.raises(InputError, match=r"at is not a time .* logs\.time_format"):
        previewed(logs={"path": write(tmp_path / "a.csv", numbered(9, at=written)), "time": "at"}, **SIMPLE)


@pytest.mark.usefixtures("spark")
@pytest.mark.parametrize(
    ("at", "time_format"),
    [(int(NOON.timestamp()), None), (int(NOON.timestamp()) * 1000, None), (NOON, None), ("10/03/26 12", "dd/MM/yy HH")],
)
def test_the_time_column_is_a_timestamp_in_expressions(tmp_path, at, time_format):
    derive = {"x": "concat(dayofweek(at), ' ', hour(at + INTERVAL 1 HOUR), ' ', at >= '2026-03-10')"}
    logs = {"path": write(tmp_path / "a.csv", [{"at": at, "clicked": 1}]), "time": "at", "time_format": time_format}
    assert previewed(logs=logs | {"derive": derive}, features=ID)[0] == [{"x": "3 13 true", "click": 1}]


@pytest.mark.usefixtures("spark")
def test_an_expression_that_was_written_for_an_epoch_still_gets_one(tmp_path):
    logs = {"path": write(tmp_path / "a.csv", [{"at": int(NOON.timestamp()), "clicked": 1}]), "time": "at"}
    derive = {"x": "concat(hour(from_unixtime(at)), ' ', floor(at % 86400 / 3600), ' ', hour(timestamp_seconds(at)))"}
    assert previewed(logs=logs | {"derive": derive}, features=ID)[0][0]["x"] == "12 12 12"


@pytest.mark.usefixtures("spark")
def test_a_condition_on_mostly_numeric_ids_keeps_the_others(tmp_path):
    text = "x,clicked\n" + "".join(f"{x},1\n" for x in [0, 1, 2, 3, "guest", "0.0"])
    assert seen(tmp_path, text, where="x != '0'") == (["1", "2", "3", "guest"], {})


@pytest.mark.usefixtures("spark")
def test_a_cast_that_fails_rejects_its_row_and_a_feature_with_no_value_draws_a_warning(settings, tmp_path, caplog):
    path = write(tmp_path / "a.csv", [*numbered(9), *numbered(1, n="many"), *numbered(1, n=2**40), *numbered(1, n="")])
    derive = {"m": "cast(n AS int)", "lenient": "try_cast(user AS int)"}
    (manifest,) = run(settings, logs={"path": path, "derive": derive}, features={"numeric": ["m", "lenient"]})
    assert (manifest.kept, sum(manifest.rejected.values())) == (10, 2)
    assert "No row has a value for lenient" in caplog.text


def test_a_huge_segment_value_is_rejected(tmp_path):
    path = write(tmp_path / "a.csv", [*numbered(9), *numbered(1, user="u" * 100_000)])
    _, rejected = previewed(logs={"path": path}, segments=["user"], **SIMPLE)
    assert list(rejected.values()) == [1]


@pytest.mark.usefixtures("spark")
def test_files_of_one_name_in_sibling_partitions_have_places_of_their_own(settings, tmp_path):
    for region in "ab":
        write(tmp_path / f"{DAY}/region={region}/part-0.parquet", numbered(1000, user=region))
    (manifest,) = run(settings, logs={"path": f"{tmp_path}/{{day}}"}, **SIMPLE)
    users = [{row["singles"][0] for row in rows_of(settings, part)} for part in manifest.slices]
    assert sum(len(own) > 1 for own in users) <= 1


def test_a_json_field_that_starts_late_is_not_taken_for_a_nested_one_of_its_name(tmp_path):
    rows = [{"shop": {"country": "FR", "about": "x" * 600}, "clicked": n % 2} for n in range(2000)]
    write(path := tmp_path / "log.jsonl", [*rows, rows[0] | {"country": "JP"}])
    found, _ = previewed(logs={"path": str(path)}, features={"categorical": ["shop.country", "country"]})
    assert found[-1]["country"] == "JP"
