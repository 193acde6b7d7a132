import json

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
from tensorflow.python.framework import kernels

from freshrank.logs.values import LoggedColumn
from freshrank.records.interface import INTERFACE
from freshrank.records.schema import Schema
from freshrank.spec.features import Features
from freshrank_jobs.server.servable import Servable, ServingError
from freshrank_models.export import WARM_UP, export
from tests.builders import Student, make_spec, shop_rows, write_slice

EVERYTHING = Features(
    categorical=["userId", "self", "a.b", "position"],
    numeric=["unit price", "name", "class", "userid"],
    multi={
        "tags": {"separator": "||"},
        "seen": {"separator": " ", "max_length": 2},
        "late": {"separator": " ", "max_length": 1, "keep": "last"},
    },
    sequences={"read": {"of": "a.b", "length": 2, "separator": " "}, "liked": {"of": "self", "keep": "first"}},
    crosses=[["self", "userId"], ["userId", "self", "a.b"]],
    vectors={"image": 3},
    training_only={"position": "a", "name": 2},
)
SMALL = {"embedding_dim": 3, "hidden": [5, 4, 3]}


def ops_that_the_server_lacks(folder):
    """TensorFlow Serving 2.21 has the CPU kernels of TensorFlow 2.21's core, without Python and without XLA."""
    assert tf.__version__.startswith("2.21.")
    graph = SavedModel.FromString((folder / "saved_model.pb").read_bytes()).meta_graphs[0].graph_def
    functions = graph.library.function
    nodes = [*graph.node, *(node for function in functions for node in function.node_def)]
    compiled = {
        "XLA" for part in (*nodes, *functions) if "_XlaMustCompile" in part.attr and part.attr["_XlaMustCompile"].b
    }

    def has(op):
        devices = {kernel.device_type for kernel in kernels.get_registered_kernels_for_op(op).kernel}
        return devices & {"CPU", "DEFAULT"} and hasattr(tf.raw_ops, op) and "PyFunc" not in op

    return compiled | {op for op in {node.op for node in nodes} if not has(op)}


def test_python_and_xla_in_an_export_would_be_noticed(tmp_path):
    compiled = tf.function(lambda x: x * x, jit_compile=True)
    serve = tf.function(lambda x: tf.py_function(abs, [compiled(x)], tf.float32), [tf.TensorSpec([], name="x")])
    tf.saved_model.save(tf.Module(), str(tmp_path), serve)
    assert ops_that_the_server_lacks(tmp_path) == {"EagerPyFunc", "XLA"}


@pytest.mark.parametrize(
    ("features", "model"),
    [
        (Features(categorical=["userId"]), SMALL),
        (Features(numeric=["unit price"]), SMALL),
        (Features(multi={"tags": {"separator": "||"}}), SMALL),
        (Features(vectors={"image": 3}), {"kind": "wide"}),
        (EVERYTHING, {"kind": "wide"}),
        (EVERYTHING, SMALL),
        (EVERYTHING, SMALL | {"kind": "dcn", "cross_layers": 3}),
        (EVERYTHING, SMALL | {"kind": "dcn_v2"}),
        (EVERYTHING, SMALL | {"kind": "dcn_v2", "rank": 2}),
        (EVERYTHING, SMALL | {"kind": "ple", "experts": 2}),
        (EVERYTHING, {"kind": "custom", "network": "documented_network:DeepFM"}),
        (EVERYTHING, SMALL | {"serve_as": "int8"}),
        (EVERYTHING, {"kind": "wide", "serve_as": "int8"}),
    ],
)
@pytest.mark.usefixtures("documented_network")
@pytest.mark.slow
def test_an_export_scores_raw_values_as_the_trainer_scores_records(tmp_path, features, model):
    model = dict(model)
    table = {"serve_as": model.pop("serve_as", "float32")}
    spec = make_spec(features=features, model=model, table=table, labels={"Click": "a", "like": "b"})
    schema, rng = Schema.of(spec), np.random.default_rng(0)

    def raw(texts):
        def draw(column):
            if column not in (*features.numeric, *features.vectors):
                return rng.choice(np.array(texts, object), 400)
            shape = (400, features.vectors[column]) if column in features.vectors else 400
            return rng.choice([np.nan, -3, 0, 1e9, np.inf], shape).astype(np.float32)

        return {name: draw(column) for column, name in schema.inputs.items()}

    def as_table(values):
        labels = {f"_label_{name}": rng.integers(0, 2, 400) for name in schema.labels}
        return pa.table({name: list(column) for name, column in values.items()} | labels)

    known = ["", "a", "a||b", " b a  a", "||", "a|||b", "é"]
    train, fresh = [write_slice(tmp_path, schema, [as_table(raw(known))])], raw([*known, "new", "new||a"])
    student = Student(tmp_path, train, spec)
    student.learn(16)
    export(student.ranker(spec.table.serve_as), as_table(fresh).slice(0, 5), tmp_path / "export")
    holdout = [write_slice(tmp_path, schema, [as_table(fresh)], index=1)]
    expected = student.score(holdout, spec.table.serve_as).scores

    servable, sent = Servable(tmp_path / "export"), {name: fresh[name] for name in schema.served_inputs.values()}
    served = servable.predict("", sent)
    np.testing.assert_allclose(np.column_stack([served["Click"], served["like"]]), expected, atol=1e-5, rtol=0)
    assert expected.std(0).min() > 3e-4
    blank = {
        name: np.full_like(values[:1], np.nan if values.dtype == np.float32 else "") for name, values in sent.items()
    }
    assert 0 < servable.predict("", blank)["Click"].item() < 1
    for shared in (list(sent)[::2], list(sent)[1::2]):
        repeated = {name: values[[3] * 400] if name in shared else values for name, values in sent.items()}
        ranked = servable.predict("rank", sent | {name: np.asarray(sent[name][3]) for name in shared})["like"]
        np.testing.assert_allclose(np.broadcast_to(ranked, 400), servable.predict("", repeated)["like"], atol=1e-6)
    assert len(list(tf.data.TFRecordDataset(str(tmp_path / "export" / WARM_UP)))) == 3
    assert not ops_that_the_server_lacks(tmp_path / "export")
    assert json.loads((tmp_path / "export" / INTERFACE).read_text())["inputs"] == schema.served_inputs


def test_strict_json_can_say_that_a_number_is_missing_and_an_oversized_request_is_refused(tmp_path):
    spec, rows = make_spec(), shop_rows(400)
    student = Student(tmp_path, [write_slice(tmp_path, Schema.of(spec), [rows])], spec)
    student.learn(16)
    export(student.ranker(), rows.slice(0, 5), tmp_path / "export")
    servable = Servable(tmp_path / "export")

    def score(price=1.0, tags=("1",)):
        texts = {"user": np.array(["1"], object), "item": np.array(["2"], object), "tags": np.array(tags, object)}
        return servable.predict("", texts | {"price": np.array([price], np.float32)})["click"].item()

    assert score(-1e38) == score(np.nan) != score(-1e37)
    assert LoggedColumn("price", pa.array([-1e38, 2]), spec.logs, "").as_numbers()[0].to_pylist() == [None, 2]
    assert 0 < score(tags=["1|" * 999_999]) < 1
    with pytest.raises(ServingError, match="A request may have 1,000,000 items of tags"):
        score(tags=["1|" * 8_000_000])
    with pytest.raises(ServingError, match=r"The lengths of user, item, tags, price are.*1 1 2 1"):
        score(tags=["1", "2"])

    def many(signature, count, tags=""):
        shared = {"user": np.array(["1"], object), "tags": np.array([tags], object), "price": np.ones(1, np.float32)}
        if signature == "serving_default":
            shared = {name: values.repeat(count) for name, values in shared.items()}
        items = np.full(count, "2", object)
        return servable.predict(signature, {"ignored": items} if signature == "describe" else shared | {"item": items})

    for signature in ("serving_default", "rank", "describe"):
        assert many(signature, 10_000)
        with pytest.raises(ServingError, match=r"A request may have 10,000 candidates.*10001"):
            many(signature, 10_001)
    with pytest.raises(ServingError, match="A request may have 5,000,000 list items over all of its candidates"):
        many("rank", 10_000, tags="1|" * 900_000)
