import csv
import gzip
import io
import pickle

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from freshrank.errors import InputError
from freshrank.logs import parts, text_files
from freshrank.logs.arrays import FAULT, LINE
from freshrank.logs.formats import parts_of
from freshrank.logs.parts import Wanted
from freshrank.logs.rejections import Reason, Rejection
from freshrank.logs.source import list_files
from freshrank.spec.common import respelt
from freshrank.spec.logs import Table

CELLS = st.text(',;"\n é1', max_size=5)
STARTS = st.sampled_from([b"", b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xff\xfe", b"a\0b\0", b"BZh91AY", b"a,b\n", b"{"])


def read(path, names, **options):
    listing = list_files(str(path))
    parts = parts_of(Table(path=str(path), **options), listing, path, Wanted(names)) if listing.files else []
    return [row for part in parts for table in part.read(names) for row in table.to_pylist()]


def cells(path, text, names, **options):
    path.write_bytes(text.encode())
    return [row.get(LINE) or [row[name] for name in names] for row in read(path, names, **options)]


@settings(max_examples=300)
@given(st.lists(st.lists(CELLS, min_size=3, max_size=3)), st.sampled_from(",;\t"), st.sampled_from([0, 1]))
def test_what_pythons_csv_module_writes_is_read_back(tmp_path_factory, table, separator, quoting):
    csv.writer(out := io.StringIO(), delimiter=separator, quoting=quoting, lineterminator="\n").writerows(table)
    path, names = tmp_path_factory.getbasetemp() / "written.csv", ["a", "b", "c"]
    filled = [[cell or None for cell in row] for row in table if "".join(row).strip()]
    assert cells(path, out.getvalue(), names, delimiter=separator, columns=names) == filled


@given(st.lists(CELLS, max_size=20), st.sampled_from(["\n", "\r\n"]), st.integers(8, 99))
def test_splits_cut_anywhere_give_each_row_once(tmp_path_factory, cells, end, split_bytes):
    table = [[str(at), cell] for at, cell in enumerate(cells)]
    with (path := tmp_path_factory.getbasetemp() / "split.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator=end).writerows([["n", "a"], *table])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parts, "SPLIT_BYTES", split_bytes)
        assert [[row["n"], row["a"] or ""] for row in read(path, ["n", "a"], delimiter=",")] == table


@given(st.lists(CELLS, max_size=20), st.integers(16, 99))
def test_blocks_cut_anywhere_give_each_row_once(tmp_path_factory, texts, block_bytes):
    table, names = [[str(at), text or None, "z"] for at, text in enumerate(texts)], ["n", "a", "b"]
    csv.writer(out := io.StringIO()).writerows([names, *table])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text_files, "BLOCK_BYTES", block_bytes)
        assert cells(tmp_path_factory.getbasetemp() / "blocks.csv", out.getvalue(), names, delimiter=",") == table


@settings(max_examples=400)
@given(STARTS, st.binary(max_size=60) | st.text(',;:|"\r\n\0a', max_size=60).map(str.encode), st.booleans())
def test_any_bytes_give_rows_or_a_message_that_names_the_file(tmp_path_factory, start, rest, packed):
    (path := tmp_path_factory.getbasetemp() / "any").write_bytes(
        gzip.compress(start + rest) if packed else start + rest
    )
    try:
        sound = not start + rest or all(isinstance(row["a"], str | None) for row in read(path, ["a"]))
    except InputError as error:
        sound = str(path) in str(error)
    assert sound


def test_a_stray_quote_costs_no_other_row(tmp_path):
    assert cells(tmp_path / "log", 'n,x\n1,"a\n2,b\n3,c"d\n4,5" nail', ["n", "x"]) == [
        ["1", '"a'],
        ["2", "b"],
        ["3", 'c"d'],
        ["4", '5" nail'],
    ]


@pytest.mark.parametrize("separator", ["\t", ",", "|", "::"])
@pytest.mark.parametrize("place", [0, 1, 2])
@pytest.mark.parametrize("between", [0, 1, 40])
@pytest.mark.parametrize("more", [[], ['"Dune" review']])
def test_the_rows_between_two_stray_quotes_are_read(tmp_path, separator, place, between, more):
    titles, names = ["Home", '"Best of', *["Home"] * between, 'Screen 27"', *more], ["n", "user"]
    names.insert(place, "title")
    logged = [{"n": str(n), "user": "ann", "title": title} for n, title in enumerate(titles)]
    (path := tmp_path / "log.csv").write_text("".join(separator.join(map(row.get, names)) + "\n" for row in logged))
    found = read(path, names, delimiter=separator, columns=names)
    assert [{name: row[name] for name in names} for row in found] == logged


def test_many_rows_between_stray_quotes_are_read_though_they_have_no_digits(tmp_path):
    table = [["ann", title, "yes"] for title in ['"Best of', *["Home"] * 20, 'Screen"']]
    text, names = "".join("\t".join(row) + "\n" for row in table), ["user", "title", "clicked"]
    assert cells(tmp_path / "log", text, names, columns=names) == table


@pytest.mark.parametrize("note", ["Hello, Ann\nit is, 5, Bob", "Café, 2\nlines, 3, 4"])
def test_a_quoted_text_whose_lines_have_as_many_separators_as_a_row_stays_one_value(tmp_path, note):
    (path := tmp_path / "log.csv").write_text(f'n,user,note,clicked\n1,u2,"{note}",0\n', encoding="utf-8")
    assert [row["note"] for row in read(path, ["note"])] == [note]


def test_a_name_is_respelt_only_where_one_column_can_be_meant():
    assert respelt(["User ID", "a b", "a.b", "X", "x"], ["user_id", "a_b", "x"]) == ["user_id", "a b", "a.b", "X", "x"]


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ('a, b\n1, "x, y"', [["1", "x, y"]]),
        ("a, b, c\n1, , 2", [["1", None]]),
        ('a, b\n1, x\n2, y\n3, "x, y"', [["1", "x"], ["2", "y"], ["3", "x, y"]]),
        ('a, b\n1, x\n2,"x, y"', [["1", "x"], ["2", "x, y"]]),
        ('c, a, b, d\n1, 2,"x, y", 3', [["2", "x, y"]]),
        ('"a","b"\n"1","x, y"', [["1", "x, y"]]),
        ("a,b\n1, x", [["1", " x"]]),
        ("a\tb\n1\tx, y", [["1", "x, y"]]),
    ],
)
def test_a_space_after_each_separator_is_part_of_it(tmp_path, text, rows):
    assert cells(tmp_path / "log", text, ["a", "b"]) == rows


@pytest.mark.parametrize("has_header", [True, False])
@pytest.mark.parametrize(
    ("delimiter", "written", "meant"),
    [
        ("|", [r"Home \| Shop", r"a\\b", "two\\\nlines", '"Best'], ["Home | Shop", r"a\b", "two\nlines", '"Best']),
        ("\t", ["a\\\tb", r"\N", r"C:\\new", r"nul\0"], ["a\tb", None, r"C:\new", "nul\0"]),
        (",", [r'"say \"hi\", Ann"', r"\N", r'"dir\\"'], ['say "hi", Ann', None, "dir\\"]),
        ("\t", [r"a\tb\nc", r"\N", '27"'], ["a\tb\nc", None, '27"']),
        ("\x01", [r"\N", r"C:\Users\tom", "a,b|c\td"], [None, r"C:\Users\tom", "a,b|c\td"]),
        (",", [r"a\,b", r"\\N", r"5\\6"], ["a,b", None, r"5\6"]),
        (",", [r'"{\"a\":1}"', r"C:\new\dir"], ['{"a":1}', r"C:\new\dir"]),
        ("::", [r"a\::b", r"\N"], ["a::b", None]),
    ],
    ids=["Redshift", "MySQL", "MySQL with quotes", "Postgres", "Hive", "Snowflake", "Spark", "a long delimiter"],
)
def test_a_warehouses_escapes_are_read_with_no_setting(tmp_path, has_header, delimiter, written, meant):
    names = ["n", "title", "clicked"]
    table = [names] * has_header + [[str(n), title, "1"] for n, title in enumerate(["Home", *written])]
    text = "".join(delimiter.join(row) + "\n" for row in table)
    rows = cells(tmp_path / "0000_part_00", text, ["title"], columns=None if has_header else names)
    assert rows == [[title] for title in ["Home", *meant]]


@pytest.mark.parametrize("has_header", [True, False])
@pytest.mark.parametrize("delimiter", ",\t|")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize(
    "title", [r"C:\temp\new", r"a\b", r"\\server\share", "ends\\", r"¯\_(ツ)_/¯", r'{"a": "x\ny \"z\""}']
)
def test_a_backslash_that_escapes_nothing_stays(tmp_path, has_header, delimiter, quoting, title):
    names, table = ["a", "n", "b"], [[title, str(n), title] for n in range(3)]
    csv.writer(out := io.StringIO(), delimiter=delimiter, quoting=quoting).writerows([names] * has_header + table)
    options = {"delimiter": delimiter, "columns": None if has_header else names}
    assert cells(tmp_path / "log", out.getvalue(), names, **options) == table


def test_postgres_text_without_a_null_is_unescaped_too(tmp_path):
    assert cells(tmp_path / "log", "1\ta\\tb\n", ["x"], columns=["n", "x"]) == [["a\tb"]]


@pytest.mark.parametrize(
    ("options", "written", "meant"),
    [({"escaped": True}, r"a\tb", "a\tb"), ({"escaped": False}, r"a\\N", r"a\\N"), ({"quoted": False}, '"a"', '"a"')],
)
def test_the_spec_settles_what_a_backslash_or_a_quote_means(tmp_path, options, written, meant):
    assert cells(tmp_path / "log", f"n,x\n1,{written}\n", ["x"], **options) == [[meant]]


def test_an_escaped_line_break_is_never_cut(tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "SPLIT_BYTES", 37)
    monkeypatch.setattr(text_files, "BLOCK_BYTES", 11)
    rows = cells(tmp_path / "log", "1|a\\\nb|0\n" * 50, ["x"], columns=["n", "x", "y"])
    assert rows == [["a\nb"]] * 50


def test_a_malformed_line_keeps_its_place_and_its_text(tmp_path):
    text = 'n::x\n1::a\n\n2::"C:\\d::c\n::\n  \n3::b\n4\n'
    assert cells(tmp_path / "log", text, ["n"]) == [["1"], '2::"C:\\d::c', ["3"], "4"]


@pytest.mark.parametrize("name", ["x", "other"])
@pytest.mark.parametrize("opening", ["[", '{"a":'])
@pytest.mark.parametrize("is_closed", [True, False])
def test_a_line_nested_100_000_deep_costs_no_other_row(tmp_path, name, opening, is_closed):
    deep = opening * 100_000 + ("1" + ("]" if opening == "[" else "}") * 100_000) * is_closed
    (path := tmp_path / "log").write_text(f'{{"x": 1}}\n{{"{name}": {deep}}}\n{{"x": 2}}\n')
    first, second, third = read(path, ["x"])
    assert [first["x"], third["x"]] == ["1", "2"]
    assert bool(second.get(FAULT)) == (name == "x" or not is_closed)


@pytest.mark.parametrize(
    ("early", "late", "name", "value"),
    [
        ("", '"Promo-Code": "a"', "promo_code", "a"),
        ('"tags": null, ', '"tags": ["a"]', "tags", ["a"]),
        ('"user": {"age": 3}, ', '"user": {"id": 7}', "user_id", "7"),
    ],
)
def test_a_field_that_first_has_a_value_late_in_a_file_is_read(tmp_path, early, late, name, value):
    (path := tmp_path / "log").write_text(f'{{{early}"n": "{"a" * 999}"}}\n' * 2500 + f"{{{late}}}\n")
    assert read(path, [name])[-1][name] == value


def test_one_nested_list_does_not_change_the_shape_of_the_others(tmp_path):
    (path := tmp_path / "log").write_text('{"x": ["a", "d"]}\n{"x": [["b"]]}\n{"x": "c"}\n')
    (part,) = parts_of(Table(path=str(path)), list_files(str(path)), path, Wanted(["x"], lists=["x"]))
    (rows,) = part.read(["x"])
    assert rows.filter(rows[FAULT].is_null())["x"].to_pylist() == [["a", "d"], ["c"]]


def test_half_an_emoji_costs_a_row_only_in_a_used_field(tmp_path):
    (path := tmp_path / "log").write_text('{"x": "\\ud83d\\ude00", "y": "\\ud83d"}\n{"x": "\\ud83d"}\n')
    first, second = read(path, ["x"])
    assert (first["x"], first[FAULT]) == ("😀", None)
    assert second[FAULT] == Rejection(Reason.NOT_TEXT).code


def test_a_json_value_is_read_as_its_text(tmp_path):
    values = {"2.0": "2", '"2.0"': "2.0", "NaN": None, '"NaN"': "NaN", '"[1]"': "[1]", r'"\u00e9\""': 'é"', '""': ""}
    values |= {"true": "true", "1e-7": "1e-7", "1e999": "inf", "123456789012345678901234": "123456789012345678901234"}
    text = "".join(f'{{"it\'s/~": {written}}}\n' for written in values)
    assert cells(tmp_path / "log", text, ["it's/~"]) == [[meant] for meant in values.values()]


@pytest.mark.parametrize("line", ["1,a\n", '{"n": 1, "x": "a"}\n'])
def test_opening_a_large_file_reads_little_of_it(tmp_path, line):
    (path := tmp_path / "log").write_text(line * ((70 << 20) // len(line)))
    table, listing, process = Table(path=str(path), columns=["n", "x"]), list_files(str(path)), psutil.Process()
    parts_of(table, listing, path, Wanted(["n", "x"]))  # The libraries load their own files.
    before = process.io_counters().read_chars
    assert len(parts_of(table, listing, path, Wanted(["n", "x"]))) == 3
    assert process.io_counters().read_chars - before < 16 << 20


def test_the_parts_of_alike_files_are_small_to_send(tmp_path):
    names = [f"column_{at}" for at in range(40)]
    for at in range(100):
        pq.write_table(pa.table({name: [at] for name in names}), tmp_path / f"{at}.parquet")
    table, listing, wanted = Table(path=str(tmp_path)), list_files(str(tmp_path)), Wanted(names)
    parts = [part for file in listing.files for part in parts_of(table, listing, file, wanted)]
    assert len(pickle.dumps(parts)) < 400 * len(parts)
