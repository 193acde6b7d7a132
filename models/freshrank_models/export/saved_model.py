"""A SavedModel for TensorFlow Serving that takes raw values and carries its own warm-up requests."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf
from tensorflow_serving.apis import predict_pb2, prediction_log_pb2

from freshrank.errors import DamagedError, error_summary
from freshrank.records.schema import Schema
from freshrank.spec import Model
from freshrank.storage.documents import Document
from freshrank_models.embedding.device_table import FloatTable
from freshrank_models.embedding.key_map import KeyMap, SortedKeys
from freshrank_models.inputs import raw_inputs
from freshrank_models.networks.ranker import Ranker

SIGNATURE = "serving_default"
WARM_UP = "assets.extra/tf_serving_warmup_requests"
INTERFACE = "assets.extra/freshrank.json"


class Interface(Document):
    """Tells callers which input takes each column, how lists are joined, and what the outputs are."""

    inputs: dict[str, str]
    separators: dict[str, str]
    outputs: list[str]


def export(ranker: Ranker, sample: pa.Table, folder: Path) -> None:
    """Write the SavedModel. `sample` holds raw rows for the warm-up, with columns named after the model's inputs."""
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

    separators = {feature.name: feature.separator for feature in schema.lists}
    Interface(inputs=schema.served_inputs, separators=separators, outputs=schema.labels).write(folder / INTERFACE)
    with tf.io.TFRecordWriter(str(folder / WARM_UP)) as writer:
        for rows in (sample.slice(0, 1), sample):
            log = prediction_log_pb2.PredictLog(request=_request(rows, schema, specs))
            writer.write(prediction_log_pb2.PredictionLog(predict_log=log).SerializeToString())


def load_export(folder: Path, schema: Schema, model: Model) -> Ranker:
    """Rebuild a ranker from an export's variables, so that a model whose checkpoint is gone can still score records."""

    def stored(place: str) -> Any:
        return reader.get_tensor(f"state/{place}/.ATTRIBUTES/VARIABLE_VALUE")

    try:
        with tf.device("CPU"):
            reader, ranker = tf.train.load_checkpoint(str(folder / "variables/variables")), Ranker(schema, model)
            ranker.key_map = KeyMap(schema.fields, stored("0/_keys")[:-1])
            if reader.has_tensor("state/1/codes/.ATTRIBUTES/VARIABLE_VALUE"):
                floats = stored("1/floats")
                values = np.hstack([stored("1/codes") * floats[:, :1], floats[:, 1:]])
            else:
                values = stored("1/values")
            ranker.table = FloatTable(values, model.vector_width)
            for place, variable in enumerate(ranker.dense_state, 2):
                variable.assign(stored(str(place)))
    except (tf.errors.OpError, ValueError, RuntimeError, IndexError) as error:
        raise DamagedError(f"The export {folder} is damaged ({error_summary(error)}).") from None
    return ranker


def _request(rows: pa.Table, schema: Schema, specs: dict[str, tf.TensorSpec]) -> predict_pb2.PredictRequest:
    request = predict_pb2.PredictRequest()
    request.model_spec.signature_name = SIGNATURE
    for column, name in schema.served_inputs.items():
        values = schema.as_sent(column, rows[name].to_pylist())
        request.inputs[name].CopyFrom(tf.make_tensor_proto(values, specs[name].dtype))
    return request
