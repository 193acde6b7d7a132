"""A SavedModel for TensorFlow Serving that takes raw values and carries its own warm-up requests."""

from pathlib import Path

import pyarrow as pa
import tensorflow as tf
from tensorflow_serving.apis import predict_pb2, prediction_log_pb2

from freshrank.records.schema import Schema
from freshrank.storage import Document
from freshrank_models import raw_inputs
from freshrank_models.key_map import SortedKeys
from freshrank_models.ranker import Ranker

SIGNATURE = "serving_default"
WARM_UP = "assets.extra/tf_serving_warmup_requests"
INTERFACE = "assets.extra/freshrank.json"


class Interface(Document):
    """For callers: the input that each column goes to, and how lists are joined."""

    inputs: dict[str, str]
    separators: dict[str, str]
    outputs: list[str]


def export(ranker: Ranker, sample: pa.Table, folder: Path) -> None:
    """`sample` holds some raw rows, under the names of the model's inputs."""
    schema, keys = ranker.schema, SortedKeys(ranker.key_map)
    specs = raw_inputs.signature(schema)

    def serve(raw: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        scores = ranker.scores(raw_inputs.encode(raw, schema, keys))
        return dict(zip(schema.labels, tf.unstack(scores, axis=1), strict=True))

    # Every variable is listed by hand. One that Keras hides would load in Python and then fail in the server.
    root = tf.Module()
    root.state = [keys, ranker.table, *ranker.dense_state]
    function = tf.function(serve, autograph=False).get_concrete_function(specs)
    tf.saved_model.save(root, str(folder), {SIGNATURE: function})

    separators = {column: multi.separator for column, multi in schema.features.multi.items()}
    Interface(inputs=schema.served_inputs, separators=separators, outputs=schema.labels).write(folder / INTERFACE)
    with tf.io.TFRecordWriter(str(folder / WARM_UP)) as writer:
        for rows in (sample.slice(0, 1), sample):
            log = prediction_log_pb2.PredictLog(request=_request(rows, schema, specs))
            writer.write(prediction_log_pb2.PredictionLog(predict_log=log).SerializeToString())


def _request(rows: pa.Table, schema: Schema, specs: dict[str, tf.TensorSpec]) -> predict_pb2.PredictRequest:
    request = predict_pb2.PredictRequest()
    request.model_spec.signature_name = SIGNATURE
    for column, name in schema.served_inputs.items():
        values = schema.as_sent(column, rows[name].to_pylist())
        request.inputs[name].CopyFrom(tf.make_tensor_proto(values, specs[name].dtype))
    return request
