import csv
import gzip
import io
from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from freshrank.errors import InputError
from freshrank.logs.formats import format_of
from freshrank.logs.separated import Layout, rows
from freshrank.logs.text import TextFile
from freshrank.spec.names import respelt

CELLS = st.text(',;"\n é1', max_size=5)
STARTS = st.sampled_from([b"", b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xff\xfe", b"a\0b\0", b"BZh91AY", b"a,b\n", b"{"])


@settings(max_examples=300)
@given(st.lists(st.lists(CELLS, min_size=3, max_size=3)), st.sampled_from(",;\t"), st.sampled_from([0, 1]))
def test_what_pythons_csv_module_writes_is_read_back(table, separator, quoting):
    csv.writer(out := io.StringIO(), delimiter=separator, quoting=quoting, lineterminator="\n").writerows(table)
    assert list(rows(out.getvalue().split("\n"), separator, 3)) == [row for row in table if "".join(row).strip()]


@given(st.lists(st.text("aé,", max_size=9), max_size=9), st.sampled_from(["\n", "\r\n"]), st.sets(st.integers(1, 99)))
def test_splits_cut_anywhere_give_each_line_once(tmp_path_factory, lines, end, cuts):
    size = (path := tmp_path_factory.getbasetemp() / "split").write_bytes("".join(f"{n}{end}" for n in lines).encode())
    edges = [0, *sorted(cut for cut in cuts if cut < size), size]
    assert [line for span in pairwise(edges) for line in TextFile.of(path).lines(*span)] == lines


@settings(max_examples=400)
@given(STARTS, st.binary(max_size=60) | st.text(',;:|"\r\n\0a', max_size=60).map(str.encode), st.booleans())
def test_any_bytes_give_rows_or_a_message_that_names_the_file(tmp_path_factory, start, rest, packed):
    (path := tmp_path_factory.getbasetemp() / "any").write_bytes(
        gzip.compress(start + rest) if packed else start + rest
    )
    try:
        format_of(path)
        layout = Layout.of((file := TextFile.of(path)).head(), None, None, ["a"])
        found = rows(file.lines(), layout.separator, len(layout.names))
        sound = all(isinstance(row, str) or len(row) == len(set(layout.names)) for row in found)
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


def test_a_name_is_respelt_only_where_one_column_can_be_meant():
    assert respelt(["User ID", "a b", "a.b", "X", "x"], ["user_id", "a_b", "x"]) == ["user_id", "a b", "a.b", "X", "x"]


def test_a_space_after_each_separator_is_part_of_it():
    assert Layout.of(["a, b", '1, "x, y"'], None, None, ["a"]).separator == ", "
    assert Layout.of(["a,b", "1, x"], None, None, ["a"]).separator == ","
    assert Layout.of(["a\tb", "1\tx, y"], None, None, ["a"]).separator == "\t"
