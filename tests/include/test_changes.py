import pytest

from freshrank.lifecycle.changes import has_other_inputs, new_features, why_not_warm
from tests.builders import make_spec

LOGS = {"path": "/logs", "time": "at", "derive": {"cost": "cents / 100", "price": "cost * 1.2", "won": "clicks > 0"}}
FEATURES = {"categorical": ["user", "item"], "numeric": ["price"], "counters": {"seen": {"by": "item"}}}
JOINS = [{"path": "/items", "key": "item"}, {"path": "/users", "key": "user"}]


def spec(logs=(), features=(), derive=(), **sections):
    own = LOGS | {"joins": JOINS, "derive": LOGS["derive"] | dict(derive)} | dict(logs)
    return make_spec(logs=own, features=FEATURES | dict(features), labels={"click": "won"}, **sections)


@pytest.mark.parametrize(
    ("edit", "new", "other_inputs", "cold"),
    [
        ({"train": {"dropout": 0.1}, "segments": ["os"]}, [], False, []),
        ({"derive": {"unused": "1"}}, [], False, []),
        ({"features": {"categorical": ["item", "user"]}}, [], True, []),
        ({"features": {"categorical": ["item"]}, "logs": {"joins": JOINS[:1]}}, [], True, []),
        ({"features": {"categorical": ["user", "item", "os"]}}, ["os"], True, []),
        ({"features": {"counters": {"seen": {"by": "user"}}}}, ["seen"], True, []),
        ({"derive": {"cost": "cents / 10"}}, ["price"], True, []),
        ({"derive": {"won": "clicks > 1"}}, ["seen"], True, ["the labels"]),
        ({"logs": {"joins": [JOINS[0], {"path": "/users", "key": "buyer"}]}}, [], True, ["the joins"]),
        ({"features": {"categorical": ["os"], "numeric": [], "counters": {}}}, ["os"], True, ["the features"]),
    ],
)
def test_what_an_edit_means_for_the_live_model(edit, new, other_inputs, cold):
    assert new_features(spec(), spec(**edit)) == new
    assert has_other_inputs(spec(), spec(**edit)) is other_inputs
    assert why_not_warm(spec(), spec(**edit)) == cold


def test_a_custom_network_starts_cold_if_what_it_is_given_changes():
    model = {"kind": "custom", "network": "mine:Net"}
    assert why_not_warm(spec(model=model), spec(model=model, features={"numeric": []})) == ["the features"]
    assert why_not_warm(spec(model=model), spec(model=model, features={"wide_crosses": [["user", "item"]]})) == []
