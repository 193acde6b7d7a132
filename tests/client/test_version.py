import math

import pandas as pd
import pyarrow as pa
import pytest

from freshrank_client.transport import Input, Signature
from freshrank_client.version import Candidates, Version, lenient_label

# `title` is joined by `shop`, which is no feature.
COLUMNS = {
    "serving_default": ["user", "item", "price", "title"],
    "rank": ["user", "item", "price", "shop"],
    "rank_overriding": ["user", "item", "price", "shop", "title"],
}
NAMES = {signature: {column: column for column in columns} for signature, columns in COLUMNS.items()}
VERSION = Version(
    1_700_000_000_000_003,
    {name: Signature({column: Input(column != "price") for column in own}, ["click"]) for name, own in COLUMNS.items()},
    {"inputs": NAMES["serving_default"], "signatures": NAMES},
)
USER, ITEM = {"user": 7, "shop": "a"}, {"item": 1, "price": 2}


def request(user, candidates, lenient=()):
    return VERSION.request(user, Candidates(candidates), lambda column: column in lenient)


@pytest.mark.parametrize(
    ("user", "candidates", "message"),
    [
        ({}, [{}, {}], "Version 3 needs item, price, shop, user"),
        ({"usr": 7, "shop": "a"}, [ITEM], "needs user. .* It does not take usr, so check the spelling"),
        (USER, [ITEM, {"item": 2}], "needs price, which the candidate at index 1 lacks"),
        (USER, pd.DataFrame({"item": [1]}), "needs price"),
        (USER, [ITEM | {"titel": "News"}], "takes title, not titel"),
        (USER, [ITEM, ITEM | {"Title": "News"}], "takes title, not Title"),
        ({"user": 7}, [ITEM | {"title": "News"}, ITEM], "needs title, which the candidate at index 1 lacks"),
        (USER, [{"item": 1, "price": "cheap"}], "cannot take 'cheap' as price"),
        (USER, [{"item": [1], "price": 2}], r"cannot take \[1\] as item"),
        (USER, {"item": [1], "price": [2]}, "a list with a mapping for each, or as a data frame"),
        (USER, pd.DataFrame([[1, 2, 3]], columns=["item", "price", "item"]), "two columns called 'item'"),
    ],
)
def test_an_absent_misspelt_or_unfit_input_raises(user, candidates, message):
    with pytest.raises(ValueError, match=message):
        request(user, candidates)


def test_none_is_missing_and_the_users_value_stands_in_for_a_candidates():
    inputs = request(USER | {"user": None, "price": 5}, [{"item": None}, {"item": 2, "price": None}]).inputs
    assert inputs["user"] == [""]
    assert inputs["item"] == ["", "2"]
    assert inputs["price"] == pytest.approx([5, math.nan], nan_ok=True)


@pytest.mark.parametrize("new", [{"cost": 1}, {"title_words": 1}, {"title2": 1}, {"titles": 1, "title": None}])
def test_an_input_may_be_passed_before_a_version_takes_it(new):
    assert request(USER, [ITEM | new]).unused == new.keys() - {"title"}


def test_a_joined_column_may_be_passed_for_some_candidates_or_in_place_of_its_key():
    some = request(USER, [ITEM, ITEM | {"title": "News"}])
    assert some.signature == "rank_overriding"
    assert some.inputs["title"] == ["", "News"]
    assert request({"user": 7}, [ITEM | {"title": "News"}]).inputs["shop"] == [""]


@pytest.mark.parametrize("frame", [pd.DataFrame, pa.Table.from_pylist])
def test_a_data_frame_is_the_same_as_its_rows(frame):
    rows = [ITEM | {"title": None}, {"item": None, "price": 0.5, "title": "News"}]
    assert request(USER, frame(rows)) == request(USER, rows)


@pytest.mark.parametrize("candidates", [[{"item": 1}], [ITEM, {"item": 1}], [{"item": 1, "price": "cheap"}]])
def test_after_a_rollback_the_inputs_that_changed_go_as_missing_and_no_others(candidates):
    excused = request(USER, candidates, lenient=["price"])
    assert math.isnan(excused.inputs["price"][-1])
    assert excused.excused == {"price"}
    with pytest.raises(ValueError, match="needs user"):
        request({"shop": "a"}, candidates, lenient=["price"])


def test_after_a_rollback_the_newer_versions_name_is_no_misspelling():
    assert request(USER, [ITEM | {"titles": "News"}], lenient=["titles"]).signature == "rank"


def test_the_time_of_a_request_is_optional_but_a_feature_of_the_same_name_is_not():
    def version(time_input):
        signatures = {"serving_default": Signature({"request_time": Input(True)}, ["click"])}
        return Version(1, signatures, {"inputs": {"request_time": "request_time"}, "time_input": time_input})

    assert version("request_time").request({}, Candidates([{}])).inputs == {"request_time": [""]}
    with pytest.raises(ValueError, match="needs request_time"):
        version(None).request({}, Candidates([{}]))


def test_a_label_has_only_the_characters_that_a_server_allows():
    assert lenient_label("unit price_é") == "lenient_unit20price_c3a9"
