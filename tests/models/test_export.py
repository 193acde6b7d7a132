import json

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf

from freshrank.records.schema import Schema
from freshrank.spec import Features, Model
from freshrank_jobs.server.servable import Servable
from freshrank_models import passes
from freshrank_models.export import INTERFACE, WARM_UP, export
from freshrank_models.trainer import Trainer
from tests.builders import write_slice


@pytest.mark.parametrize(
    "features",
    [
        Features(categorical=["userId"]),
        Features(numeric=["unit price"]),
        Features(multi={"tags": {"separator": "||"}}),
        Features(
            categorical=["userId", "self", "a.b"],
            numeric=["unit price", "name", "class", "kwargs", "userid"],
            multi={"tags": {"separator": "||"}, "seen": {"separator": " "}},
            crosses=[["self", "userId"], ["userId", "self", "a.b"]],
        ),
    ],
)
def test_an_export_scores_raw_values_as_the_trainer_scores_records(tmp_path, features):
    schema, rng = Schema(features=features, labels=["Click", "like"]), np.random.default_rng(0)

    def raw(texts):
        return {
            name: rng.choice([np.nan, -3, 0, 1e9, np.inf], 400).astype(np.float32)
            if column in features.numeric
            else rng.choice(np.array(texts, object), 400)
            for column, name in schema.inputs.items()
        }

    def as_slice(values, index):
        labels = {f"_label_{name}": rng.integers(0, 2, 400) for name in schema.labels}
        return [write_slice(tmp_path, schema, [pa.table(values | labels)], index=index)]

    known = ["", "a", "a||b", "b a  a", "||", "a|||b", "é"]
    train, fresh = as_slice(raw(known), 0), raw([*known, "new", "new||a"])
    ranker = passes.new_ranker(tmp_path, train, schema, Model(embedding_dim=3, hidden=[5]))
    passes.learn(Trainer(ranker), tmp_path, train, 16)
    export(ranker, pa.table(fresh).slice(0, 5), tmp_path / "export")

    servable = Servable(tmp_path / "export")
    served = servable.predict("", fresh)
    blank = {
        name: np.array([np.nan] if values.dtype == np.float32 else [""], values.dtype) for name, values in fresh.items()
    }
    assert 0 < servable.predict("", blank)["Click"].item() < 1
    _, expected = passes.score(ranker, tmp_path, as_slice(fresh, 1))
    np.testing.assert_allclose(np.column_stack([served["Click"], served["like"]]), expected, atol=1e-6)
    assert expected.std(0).min() > 1e-3
    assert len(list(tf.data.TFRecordDataset(str(tmp_path / "export" / WARM_UP)))) == 2
    assert json.loads((tmp_path / "export" / INTERFACE).read_text())["inputs"] == schema.inputs
