"""A SavedModel for TensorFlow Serving that takes raw values and carries its own warm-up requests."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf
from tensorflow_serving.apis import predict_pb2, prediction_log_pb2

from freshrank.errors import DamagedError, error_summary
from freshrank.features.multi import IdList
from freshrank.features.sequences import ItemSequence
from freshrank.history.bundle import Bundle
from freshrank.history.clock import moment
from freshrank.history.samples import SampleRequest, sample_requests
from freshrank.records.interface import DESCRIBE, INTERFACE, Canary, Interface
from freshrank.records.schema import Schema
from freshrank.records.signatures import DEFAULT, MOST_CANDIDATES, Signatures
from freshrank.spec import Model
from freshrank.spec.features import REQUEST_TIME
from freshrank_models.embedding.device_table import FloatTable
from freshrank_models.embedding.key_map import KeyMap
from freshrank_models.export.signatures import Served
from freshrank_models.inputs.raw_request import at_most
from freshrank_models.networks.ranker import Ranker

WARM_UP = "assets.extra/tf_serving_warmup_requests"


def export(
    ranker: Ranker, sample: pa.Table, folder: Path, bundle: Bundle | None = None, canary: Canary | None = None
) -> None:
    """Write the SavedModel. `sample` holds raw rows for the warm-up, with columns named after the model's inputs."""
    schema, bundle = ranker.schema, bundle or Bundle(ranker.schema)
    served, signatures = Served(ranker, bundle), bundle.signatures
    # Every variable is listed by hand. One that Keras hides would load in Python and then fail in the server.
    root = tf.Module()
    root.state, root.lookups = [served.keys, ranker.table, *ranker.dense_state], served.lookups
    interface = Interface(
        inputs=signatures.inputs(DEFAULT),
        separators={each.name: each.separator for each in schema.all if isinstance(each, IdList | ItemSequence)},
        outputs=schema.labels,
        signatures={name: signatures.inputs(name) for name in signatures.columns if name != DEFAULT},
        features_as_of=moment(bundle.snapshot.contents.until) if bundle.snapshot else None,
        vectors={column: shape[0] for column, own in signatures.features.items() if (shape := own.request_type[1])},
        canary=canary or Canary(),
        logged=bundle.logged,
        time_input=REQUEST_TIME if schema.features.time else None,
        most_candidates=MOST_CANDIDATES,
    )
    tf.saved_model.save(root, str(folder), served.functions() | {DESCRIBE: _constant(interface.model_dump_json())})
    interface.write(folder / INTERFACE)
    plain, rank, *_ = sample_requests(bundle, sample)
    first_row = replace(plain, inputs={name: values[:1] for name, values in plain.inputs.items()})
    with tf.io.TFRecordWriter(str(folder / WARM_UP)) as writer:
        for request in (first_row, plain, rank):
            log = prediction_log_pb2.PredictLog(request=_as_proto(request, signatures))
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
            required = len(ranker.dense_state) - len(ranker.optional_state)
            for at, variable in enumerate(ranker.dense_state):
                if at < required or reader.has_tensor(f"state/{at + 2}/.ATTRIBUTES/VARIABLE_VALUE"):
                    variable.assign(stored(str(at + 2)))
    except (tf.errors.OpError, ValueError, RuntimeError, IndexError) as error:
        raise DamagedError(f"The export {folder} is damaged ({error_summary(error)}).") from None
    return ranker


def _constant(text: str) -> Any:
    """Make a signature that returns this text, since a server gives callers no access to an export's files."""

    def answer(ignored: tf.Tensor) -> dict[str, tf.Tensor]:
        with at_most(tf.size(ignored), MOST_CANDIDATES, "candidates"):
            return {"interface": tf.identity([text])}

    return tf.function(answer, autograph=False).get_concrete_function(tf.TensorSpec([None], tf.string, "ignored"))


def _as_proto(sample: SampleRequest, signatures: Signatures) -> predict_pb2.PredictRequest:
    request = predict_pb2.PredictRequest()
    request.model_spec.signature_name = sample.signature
    for column, name in signatures.inputs(sample.signature).items():
        dtype = tf.as_dtype(signatures.features[column].request_type[0])
        request.inputs[name].CopyFrom(tf.make_tensor_proto(sample.inputs[name], dtype))
    return request
