import pytest

from freshrank.records.interface import Origins, Signatures
from freshrank.records.schema import Schema
from tests.builders import make_spec

LOGGED, JOINED = ["user", "item", "price"], [["item", "author", "born", "price"], ["author", "fans"]]
JOINS = [{"path": "/items", "key": "item"}, {"path": "/authors", "key": "author"}]


@pytest.mark.parametrize(
    ("numeric", "derive", "sent", "asked"),
    [
        (["fans"], {}, [], ["user", "item"]),
        (["fans"], {}, ["fans"], ["user", "fans"]),
        (["price"], {}, [], ["user", "price"]),
        (["b"], {"a": "log(fans)", "b": "a * 2"}, [], ["user", "item"]),
        (["a"], {"a": "fans * price"}, [], ["user", "a"]),
        (["a"], {"a": "fans + born"}, [], ["user", "a"]),
        (["a"], {"a": "year(current_date()) - born"}, [], ["user", "a"]),
        (["a"], {"a": "year(localtimestamp()) - born"}, [], ["user", "a"]),
        (["a"], {"a": "rank() OVER (ORDER BY born)"}, [], ["user", "a"]),
        (["born"], {"item": "lower(item)"}, [], ["user", "born"]),
    ],
)
def test_a_caller_sends_what_no_joined_table_gives_by_itself(numeric, derive, sent, asked):
    spec = make_spec(
        logs={"path": "/logs", "joins": JOINS, "derive": derive},
        features={"categorical": ["user"], "numeric": numeric},
        serving={"sent": sent},
    )
    signatures = Signatures(Schema.of(spec), Origins(spec, LOGGED, JOINED).tables(), sent)
    assert signatures.columns["rank"] == asked
