import csv
import gzip
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from freshrank.errors import InputError
from freshrank.logs import files
from freshrank.logs.files import Wanted
from freshrank.logs.parts import parts_of
from freshrank.logs.separated import Layout, rows
from freshrank.logs.sources import list_files
from freshrank.spec.logs import Table
from freshrank.spec.names import respelt

CELLS = st.text(',;"\n é1', max_size=5)
STARTS = st.sampled_from([b"", b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xff\xfe", b"a\0b\0", b"BZh91AY", b"a,b\n", b"{"])


@settings(max_examples=300)
@given(st.lists(st.lists(CELLS, min_size=3, max_size=3)), st.sampled_from(",;\t"), st.sampled_from([0, 1]))
def test_what_pythons_csv_module_writes_is_read_back(table, separator, quoting):
    csv.writer(out := io.StringIO(), delimiter=separator, quoting=quoting, lineterminator="\n").writerows(table)
    assert list(rows(out.getvalue().split("\n"), separator, 3)) == [row for row in table if "".join(row).strip()]


def read(path, names, **options):
    parts = parts_of(Table(path=str(path), **options), list_files(str(path)), path, Wanted(names))
    return [row for part in parts for table in part.read(names) for row in table.to_pylist()]


@given(st.lists(CELLS, max_size=20), st.sampled_from(["\n", "\r\n"]), st.integers(8, 99))
def test_splits_cut_anywhere_give_each_row_once(tmp_path_factory, cells, end, split_bytes):
    table = [[str(at), cell] for at, cell in enumerate(cells)]
    with (path := tmp_path_factory.getbasetemp() / "split.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator=end).writerows([["n", "a"], *table])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "SPLIT_BYTES", split_bytes)
        assert [[row["n"], row["a"] or ""] for row in read(path, ["n", "a"], delimiter=",")] == table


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


def test_a_stray_quote_costs_no_other_row():
    assert list(rows(['1,"a', "2,b", '3,c"d', '4,5" nail'], ",", 2)) == [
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


@pytest.mark.parametrize("note", ["Hello, Ann\nit is, 5, Bob", "Café, 2\nlines, 3, 4"])
def test_a_quoted_text_whose_lines_have_as_many_separators_as_a_row_stays_one_value(tmp_path, note):
    (path := tmp_path / "log.csv").write_text(f'n,user,note,clicked\n1,u2,"{note}",0\n', encoding="utf-8")
    assert [row["note"] for row in read(path, ["note"])] == [note]


def test_a_name_is_respelt_only_where_one_column_can_be_meant():
    assert respelt(["User ID", "a b", "a.b", "X", "x"], ["user_id", "a_b", "x"]) == ["user_id", "a b", "a.b", "X", "x"]


def test_a_space_after_each_separator_is_part_of_it():
    assert Layout.of(["a, b", '1, "x, y"'], None, None, ["a"]).separator == ", "
    assert Layout.of(["a, b, c", "1, , 2"], None, None, ["a"]).separator == ", "
    assert Layout.of(["a, b", "1, x", "2, y", '3, "x, y"'], None, None, ["a"]).separator == ", "
    assert Layout.of(["a, b", "1, x", '2,"x, y"'], None, None, ["a"]).separator == ", "
    assert list(rows(['1, 2,"x, y", 3'], ", ", 4)) == [["1", "2", "x, y", "3"]]
    assert Layout.of(['"a","b"', '"1","x, y"'], None, None, ["a"]).separator == ","
    assert Layout.of(["a,b", "1, x"], None, None, ["a"]).separator == ","
    assert Layout.of(["a\tb", "1\tx, y"], None, None, ["a"]).separator == "\t"
