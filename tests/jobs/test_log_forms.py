"""The same rows, saved in each of the ways that logs come in, give the records of a clean Parquet file."""

import csv
import gzip
import io
import json
from datetime import timedelta, timezone
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from freshrank.errors import InputError
from freshrank.logs import parts
from freshrank.periods import shifted
from freshrank.settings import Settings
from freshrank_jobs.extract import slices
from tests.builders import DAY
from tests.jobs.extracting import NOON, SIMPLE, numbered, rows_of, run, run_each_day_alone, write
from tests.stock_reader import key_of

pytestmark = pytest.mark.usefixtures("spark")
COUNT = 300
# File order is not time order, so the slices tell whether times were read rightly.
ROWS = [
    {
        "row_no": n,
        "user_id": [42, 7, None, 2**53][n % 4],
        "session": 2**63 - 1 - n % 3,
        "item": ["007", "7", "café", None, 'a,b;"c"'][n % 5],
        "price": [1.5, None, -0.25, 1200.125][n % 4],
        "tags": ["a|b", None, "é"][n % 3],
        "shown_at": NOON + timedelta(hours=n),
        "clicked": int(n % 7 < 2),
    }
    for n in (at * 37 % COUNT for at in range(COUNT))
]
FEATURES = {"categorical": ["user_id", "session", "item"], "numeric": ["row_no", "price"], "multi": {"tags": {}}}


def changed(**columns):
    return [row | {name: change(row.get(name), row) for name, change in columns.items()} for row in ROWS]


def given(change):
    return lambda value, _: None if value is None else change(value)


def renamed(change):
    return [{change(name): value for name, value in row.items()} for row in ROWS]


def text(rows=ROWS, separator=",", end="\n", header=True):
    out = io.StringIO()
    writer = csv.DictWriter(out, rows[0], delimiter=separator, lineterminator=end)
    if header:
        writer.writeheader()
    writer.writerows(rows)
    return out.getvalue()


def json_lines(rows=ROWS):
    return "".join(json.dumps({k: v for k, v in row.items() if v is not None}, default=str) + "\n" for row in rows)


def parquet(rows=ROWS, **options):
    pq.write_table(pa.Table.from_pylist(rows), out := io.BytesIO(), **options)
    return out.getvalue()


def zstd(content):
    return pa.compress(content.encode(), "zstd", asbytes=True)


def timed(change):
    return text(changed(shown_at=given(change)))


def labelled(no, yes):
    return text(changed(clicked=given(lambda value: (no, yes)[value])))


def nested(row):
    user = {"id": row["user_id"]} if row["user_id"] else {}
    rest = {name: value for name, value in row.items() if name != "user_id"}
    return rest | {"user": user, "tags": (row["tags"] or "").split("|"), "extra": {"a": [{"b": 1}]} if user else None}


# Each is a day of one log, with one spec. So formats, spellings and types also change from day to day.
FORMS = {
    "csv.csv": text(),
    "json lines with optional keys.jsonl": json_lines(),
    "nan for what is missing.jsonl": json_lines(
        [{name: np.nan if value is None else value for name, value in row.items()} for row in ROWS]
    ),
    "nested json.jsonl": json_lines(map(nested, ROWS)),
    "gzip parquet.parquet": parquet(compression="gzip"),
    "zstd parquet.parquet": parquet(compression="zstd"),
    "brotli parquet.parquet": parquet(compression="brotli"),
    "gzip.csv.gz": gzip.compress(text().encode()),
    "zstd.jsonl.zst": zstd(json_lines()),
    "parquet with no extension": parquet(),
    "gzip with no extension": gzip.compress(text().encode()),
    "bom and crlf.csv": text(end="\r\n").encode("utf-8-sig"),
    "utf-16 with tabs.txt": text(separator="\t", end="\r\n").encode("utf-16"),
    "latin-1.csv": text().encode("latin-1"),
    "semicolons and decimal commas.csv": text(changed(price=given(lambda v: str(v).replace(".", ","))), ";"),
    "a long separator.dat": text(separator="\t").replace("\t", "~|~"),
    "quoted newlines in an added column.csv": text(changed(note=lambda *_: 'one\n"two",\n\nthree')),
    "a title and blank rows.csv": "Clicks, March\n\n" + text().replace("\n", "\n,,,,,,,\n\n", 9),
    "another order.csv": text([dict(reversed(row.items())) for row in ROWS]),
    "capitals and spaces.csv": text(renamed(lambda name: name.replace("_", " ").title())),
    "dots.parquet": parquet(renamed(lambda name: name.replace("_", ".").upper())),
    "hyphens.jsonl": json_lines(renamed(lambda name: name.replace("_", "-"))),
    "labels of -1 and 1.csv": labelled(-1, 1),
    "labels of true and false.csv": labelled("False", "TRUE"),
    "labels of yes and no.csv": labelled("no", "Yes"),
    "boolean labels.parquet": parquet(changed(clicked=given(bool))),
    "offsets.csv": timed(lambda at: at.astimezone(timezone(timedelta(hours=at.hour - 12, minutes=30))).isoformat()),
    "zulu with fractions.csv": timed(lambda at: f"{at:%Y-%m-%dT%H:%M:%S.%f}Z"),
    "epochs from seconds to nanoseconds.csv": timed(lambda at: int(at.timestamp()) * 1000 ** (at.hour % 4)),
    "ids as floats.parquet": parquet(changed(user_id=given(float))),
    "ids as floats.csv": text(changed(user_id=given(float))),
    "ids as floats.jsonl": json_lines(changed(user_id=given(float))),
    "ids and numbers as text.parquet": parquet(changed(user_id=given(str), session=given(str), price=given(str))),
}
WITH_SETTINGS = {
    "compact times": (timed(lambda at: f"{at:%y%m%d%H}"), {"time_format": "yyMMddHH"}),
    "no header": (text(header=False), {"columns": list(ROWS[0])}),
    "another encoding": (text().encode("gb18030"), {"encoding": "gb18030"}),
    "grouped thousands": (text(changed(price=given("{:,}".format))), {"decimal": "."}),
}


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)


def contents(settings, manifest):
    """Each slice's rows. Their ids and their order depend on the day."""
    assert not manifest.rejected
    slices = ([row | {"id": None} for row in rows_of(settings, part)] for part in manifest.slices)
    return [sorted(rows, key=lambda row: row["numbers"][0]) for rows in slices]


@pytest.fixture(scope="module", autouse=True)
def three_slices():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(slices, "MIN_SLICE_ROWS", COUNT // 10)
        patch.setattr(slices, "SLICES", 3)
        yield


@pytest.fixture(scope="module")
def extracted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("forms")
    forms, settings = FORMS | {"clean.parquet": parquet()}, Settings(home=folder / "home")
    for at, (name, content) in enumerate(forms.items()):
        save(folder / shifted(DAY, at + 1 - len(forms)) / name, content)
    manifests = run_each_day_alone(settings, logs={"path": f"{folder}/{{day}}", "time": "shown_at"}, features=FEATURES)
    return {name: contents(settings, manifest) for name, manifest in zip(forms, manifests, strict=True)}


def test_the_clean_file_has_its_rows_in_time_order_with_whole_ids(extracted):
    slices = extracted["clean.parquet"]
    rows = [row for part in slices for row in part]
    assert ([row["numbers"][0] for row in rows], len(slices)) == (list(range(COUNT)), 3)
    assert rows[0]["singles"] == list(map(key_of, FEATURES["categorical"], ("42", "9223372036854775807", "007")))


@pytest.mark.parametrize("form", FORMS)
def test_a_form_gives_the_clean_files_records(extracted, form):
    np.testing.assert_equal(extracted[form], extracted["clean.parquet"])


@pytest.mark.parametrize("form", WITH_SETTINGS)
def test_a_form_that_needs_a_setting_gives_them_too(extracted, settings, tmp_path, form):
    content, options = WITH_SETTINGS[form]
    save(tmp_path / DAY, content)
    (manifest,) = run(settings, logs={"path": f"{tmp_path}/{{day}}", "time": "shown_at", **options}, features=FEATURES)
    np.testing.assert_equal(contents(settings, manifest), extracted["clean.parquet"])


def test_text_that_is_read_in_splits_gives_them_too(extracted, settings, tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "SPLIT_BYTES", 9000)
    save(tmp_path / DAY, FORMS["a title and blank rows.csv"])
    (manifest,) = run(settings, logs={"path": f"{tmp_path}/{{day}}", "time": "shown_at"}, features=FEATURES)
    np.testing.assert_equal(
        *(list(chain(*slices)) for slices in (contents(settings, manifest), extracted["clean.parquet"]))
    )


def test_a_feature_that_was_added_is_missing_before_and_a_type_may_change_within_a_day(settings, tmp_path, caplog):
    write(tmp_path / f"{shifted(DAY, -1)}/a.parquet", [{"user": 42, "clicked": 1}])
    for name, user in {"a": 42, "b": 42.0, "c": "42"}.items():
        write(tmp_path / f"{DAY}/{name}.parquet", [{"user": user, "n": 1, "clicked": 1}])
    rows = [
        row
        for day in run(settings, logs={"path": f"{tmp_path}/{{day}}"}, **SIMPLE)
        for row in rows_of(settings, *day.slices)
    ]
    assert {row["singles"][0] for row in rows} == {key_of("user", "42")}
    np.testing.assert_equal([row["numbers"][0] for row in rows], [np.nan, 1, 1, 1])
    assert "lack n, which is read as missing there" in caplog.text


@pytest.mark.parametrize("number", ["1,250", "1.250,5"])
def test_one_ambiguous_number_stops_the_day_and_names_its_place_and_the_setting(settings, tmp_path, number):
    write(tmp_path / f"{DAY}.csv", [*numbered(200), *numbered(1, n=number)])
    with pytest.raises(InputError, match=rf"{DAY}\.csv has '{number}' in n\. Set logs\.decimal"):
        run(settings, logs={"path": f"{tmp_path}/{{day}}.csv"}, **SIMPLE)


def test_a_date_that_may_have_the_month_first_is_not_guessed(settings, tmp_path):
    write(tmp_path / f"{DAY}.csv", numbered(5, at="03/10/2026 12:00"))
    with pytest.raises(InputError, match=rf"{DAY}\.csv has '03/10/2026 12:00' in at\. Set logs\.time_format"):
        run(settings, logs={"path": f"{tmp_path}/{{day}}.csv", "time": "at"}, **SIMPLE)


def test_bad_rows_are_kept_aside_with_their_reasons(settings, tmp_path):
    save(log := tmp_path / DAY, text(numbered(20)) + 'u1,"2\nu2,many,0\nu3,3,1\n')
    (manifest,) = run(settings, logs={"path": f"{tmp_path}/{{day}}"}, **SIMPLE)
    (aside,) = (settings.storage / "shop/rejected").iterdir()
    assert manifest.kept == 21
    assert [json.loads(line) for line in aside.read_text().splitlines()] == [
        {"day": DAY, "reason": "the line is malformed", "file": str(log), "row": 'u1,"2'},
        {"day": DAY, "reason": "n is not a number", "file": str(log), "row": '{"user":"u2","n":"many","clicked":"0"}'},
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("user,n,clicked\n" + "x" * (5 << 20), "a line of over 4 MiB"),
        (",".join(map(str, range(10_001))), "10,001 columns"),
        ('{"tags":' * 40 + "1" + "}" * 40, "nests more than 32 deep"),
        (text(numbered(3, tags="|".join(["a"] * 10_001))), "tags has over 10,000 items.* max_length"),
        ('[{"user": 1}]', "one JSON document"),
    ],
    ids=["line", "columns", "nesting", "list", "document"],
)
def test_what_is_past_a_limit_is_refused(settings, tmp_path, content, message):
    save(tmp_path / DAY, content)
    with pytest.raises(InputError, match=message):
        run(settings, logs={"path": f"{tmp_path}/{{day}}"}, features={"multi": {"tags": {}}})


def test_paths_and_column_names_are_never_code(settings, tmp_path):
    names = ["a`; DROP VIEW logs; --", "${env:HOME}", "x' OR '1'='1", "count(*)"]
    path = write(tmp_path / "$(touch pwned); 'a'.csv", [dict.fromkeys(names, "1") | {"at": NOON}])
    (manifest,) = run(
        settings, logs={"path": path, "time": "at"}, labels={"y": names[0]}, features={"categorical": names[1:]}
    )
    (row,) = rows_of(settings, *manifest.slices)
    assert (row["singles"], row["labels"]) == ([key_of(name, "1") for name in names[1:]], [1])
