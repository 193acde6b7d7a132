import numpy as np
import pytest

from freshrank.records.schema import Schema
from freshrank_models.training import checkpoint
from tests.builders import Student, make_spec, shop_rows, with_history, write_slice
from tests.models.variables import arrays

BEFORE = {"categorical": ["user", "item"], "numeric": ["price"], "multi": {"tags": {}}}
BEFORE |= {"sequences": {"read": {"of": "item", "length": 3}}}
MODELS = [{"kind": "wide"}, {}, {"kind": "dcn"}, {"kind": "dcn_v2", "rank": 3}, {"kind": "ple"}]


def student(folder, features, model=(), parent=None, **options):
    sizes = {} if dict(model).get("kind") == "wide" else {"embedding_dim": 4, "hidden": [8]}
    spec, rows = make_spec(features=features, model=sizes | dict(model)), with_history(shop_rows(2000))
    rows = rows.append_column("os", [np.arange(2000) % 3]).append_column("age", [np.arange(2000.0, dtype=np.float32)])
    part = write_slice(folder, Schema.of(spec), [rows], revision=f"r{len(list(folder.iterdir()))}")
    return Student(folder, [part], spec, parent, **options)


@pytest.mark.parametrize("model", MODELS, ids=str)
@pytest.mark.slow
def test_with_features_added_and_reordered_and_then_dropped_the_scores_hold(tmp_path, model):
    parent = student(tmp_path, BEFORE, model)
    parent.learn(32)
    expected = parent.score(parent.slices).scores
    more = BEFORE | {
        "categorical": ["os", "item", "user"],
        "numeric": ["age", "price"],
        "wide_crosses": [["os", "item"]],
    }
    child = student(tmp_path, more, model, parent, new_features=["os", "age", "os\x1fitem"])
    assert expected.std() > 0.1
    assert child.score(child.slices).scores == pytest.approx(expected, abs=0.02)
    grandchild = student(tmp_path, BEFORE, model, child)
    assert grandchild.score(grandchild.slices).scores == pytest.approx(expected, abs=1e-5)
    np.testing.assert_equal(*(arrays(each.trainer.optimizer.adam_state) for each in (grandchild, parent)))
    assert len(checkpoint.load_counts(grandchild.folder).keys) == len(checkpoint.load_counts(parent.folder).keys)


def test_a_feature_that_keeps_its_name_and_changes_its_meaning_is_forgotten(tmp_path):
    parent = student(tmp_path, features := {"categorical": ["user", "item"]})
    parent.learn(32)
    child = student(tmp_path, features, parent=parent, new_features=["item"])
    scored = child.score(child.slices)
    assert parent.score(parent.slices).scores.std() > 2 * scored.scores.std()
