"""One value at a time gets the text that the reader gives its whole column, however the value has travelled."""

import json
import math
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from freshrank.features.keys import encode_values
from freshrank.features.lists import encode_lists
from freshrank.logs.values import LoggedColumn, conformed, plain, type_name
from freshrank.spec.logs import Logs
from freshrank_client.values import id_text, list_text, number, time_text, vector

LOGS = Logs(path="/logs", timezone="America/St_Johns")
MOMENTS = st.datetimes(datetime(1975, 1, 1), datetime(2037, 1, 1))
TYPES = [
    (pa.int64(), st.integers(-(2**63), 2**63 - 1)),
    (pa.uint64(), st.integers(0, 2**64 - 1)),
    (pa.float64(), st.floats(-(2**53), 2**53)),
    (pa.float32(), st.floats(-(2**24), 2**24, width=32)),
    (pa.float16(), st.floats(width=16)),
    (pa.decimal128(38, 9), st.decimals(-(10**18), 10**18, places=9)),
    (pa.decimal256(50, 2), st.decimals(-100, 100, places=2)),
    (pa.bool_(), st.booleans()),
    (pa.string(), st.text() | st.sampled_from(["007", "42.0", "4.2E1", "[1, 2]", "a|b"])),
    (pa.binary(), st.binary()),
    (pa.uuid(), st.uuids().map(lambda value: value.bytes)),
    (pa.date32(), st.dates()),
    (pa.timestamp("ms"), MOMENTS),
    (pa.timestamp("ns", "Asia/Tokyo"), MOMENTS),
    (pa.time32("s"), st.times()),
    (pa.time64("ns"), st.times()),
    (pa.duration("ms"), st.timedeltas(timedelta(-999), timedelta(999))),
]
each_type = pytest.mark.parametrize(("kind", "values"), TYPES, ids=[str(kind) for kind, _ in TYPES])


def column_of(stored):
    return LoggedColumn("id", conformed(stored, plain(stored.type)), LOGS, "")


def keys(texts):
    distinct, at = encode_values("id", texts)
    return distinct[at].tolist()


def without_uuids(stored):
    """pandas cannot hold a list of UUIDs, but as their bytes."""
    is_such = stored.type == pa.list_(pa.uuid())
    return stored.view(pa.list_(pa.binary(16))).cast(pa.list_(pa.binary())) if is_such else stored


def carriers(stored):
    """The column as Python's values, as Arrow's scalars, and in pandas and NumPy."""
    bare = without_uuids(stored)
    return stored.to_pylist(), list(stored), list(bare.to_pandas()), list(bare.to_numpy(zero_copy_only=False))


@each_type
@settings(max_examples=25)
@given(data=st.data())
def test_an_id_gets_the_readers_key(kind, values, data):
    stored = pa.array(data.draw(st.lists(values, min_size=1, max_size=5)), kind)
    logged, (ids, _) = type_name(kind, LOGS.timezone), column_of(stored).as_ids()
    for carried in carriers(stored):
        assert keys(pa.array([id_text(value, logged, LOGS.timezone) for value in carried])) == keys(ids)


@each_type
@settings(max_examples=15)
@given(data=st.data())
def test_a_list_gets_the_readers_keys(kind, values, data):
    items = pa.array(data.draw(st.lists(values, max_size=4)), kind)
    stored = pa.ListArray.from_arrays([0, len(items)], items)
    logged, (joined, _) = type_name(stored.type, LOGS.timezone), column_of(stored).as_joined_ids("|")
    expected = encode_lists("id", joined, "|", None, "first")
    for (carried,) in carriers(stored):
        sent = encode_lists("id", pa.array([list_text(carried, "|", logged, LOGS.timezone)]), "|", None, "first")
        assert sent.keys[sent.indices].tolist() == expected.keys[expected.indices].tolist()


@pytest.mark.parametrize(
    ("value", "logged", "text"),
    [
        (datetime(2025, 1, 1, 18, tzinfo=UTC), "", "2025-01-01 18:00:00"),
        (np.datetime64("2025-01-01T18:00:00.120", "ns"), "", "2025-01-01 18:00:00.12"),
        (np.float32(6.1), "", "6.1"),
        (6.099999904632568, "float32", "6.1"),
        (6.099999904632568, "", "6.099999904632568"),
        (1.5e-5, "", "0.000015"),
        (0.5, "decimal 2", "0.50"),
        ("1000.000000000", "decimal 9", "1000"),
        ("2025-01-01T18:00:00.000Z", "timestamp Asia/Tokyo", "2025-01-02 03:00:00"),
        ("2025-01-02 03:00:00", "timestamp Asia/Tokyo", "2025-01-02 03:00:00"),
        (1_735_754_400_000, "timestamp", "2025-01-01 18:00:00"),
        ("2025-01-01T00:00:00.000", "date", "2025-01-01"),
        (date(2025, 1, 1), "", "2025-01-01"),
        (time(18), "time ms", "18:00:00.000"),
        ("a stranger", "date", "a stranger"),
        (b"\xff\x00", "", "ff00"),
    ],
)
def test_an_id_that_has_changed_its_type_gets_its_text_back(value, logged, text):
    assert id_text(value, logged) == text


@pytest.mark.parametrize(
    "nothing",
    [None, math.nan, np.float32("nan"), pd.NA, pd.NaT, np.datetime64("NaT"), Decimal("NaN"), pa.scalar(None, "int8")],
    ids=repr,
)
def test_every_form_of_nothing_is_missing(nothing):
    assert id_text(nothing) == ""
    assert id_text(nothing, "timestamp UTC") == ""
    assert list_text(nothing, "|") == ""
    assert list_text([1, nothing], "|") == "1|"
    assert time_text(nothing) == ""
    assert math.isnan(number(nothing))
    assert json.dumps(vector(nothing, 2)) == "[NaN, NaN]"


@pytest.mark.parametrize("value", [float(2**60), np.float32(2**25)])
def test_a_float_that_has_lost_digits_is_refused_as_it_is_in_the_logs(value):
    with pytest.raises(ValueError, match="has lost digits"):
        id_text(value)


def test_the_time_of_a_request_needs_a_zone_unless_the_logs_have_none():
    assert time_text(datetime(1970, 1, 2, tzinfo=UTC)) == "86400"
    assert time_text(datetime(1970, 1, 2, 9), "timestamp", "Asia/Tokyo") == "86400"
    assert time_text("1970-01-02T09:00:00", "", "Asia/Tokyo") == "86400"
    with pytest.raises(ValueError, match="a time needs its zone"):
        time_text(datetime(1970, 1, 2))
