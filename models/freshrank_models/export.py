"""A SavedModel for TensorFlow Serving that takes raw values and carries its own warm-up requests."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf
from tensorflow_serving.apis import predict_pb2, prediction_log_pb2

from freshrank import spec
from freshrank.errors import DamagedError, error_summary
from freshrank.features.lists import IdList, ItemSequence
from freshrank.history.bundle import Bundle, SampleRequest, sample_requests
from freshrank.history.clock import moment
from freshrank.records.interface import DEFAULT, DESCRIBE, INTERFACE, MOST_CANDIDATES, Canary, Interface, Signatures
from freshrank.records.schema import Schema
from freshrank.spec.features import REQUEST_TIME
from freshrank_models.embedding.table import FloatTable, KeyMap
from freshrank_models.model import Model
from freshrank_models.ranker import Ranker
from freshrank_models.serving.encoders import RequestEncoder
from freshrank_models.serving.request import at_most
from freshrank_models.training.checkpoint import names_by_position, require_trained, restore

WARM_UP = "assets.extra/tf_serving_warmup_requests"


def export(
    model: Model, sample: pa.Table, folder: Path, bundle: Bundle | None = None, canary: Canary | None = None
) -> None:
    """Write the SavedModel. `sample` holds raw rows for the warm-up, with columns named after the model's inputs."""
    schema, bundle = model.schema, bundle or Bundle(model.schema)
    encoder, signatures = RequestEncoder(schema, model.key_map, bundle), bundle.signatures
    # Every variable is listed by hand. One that Keras hides would load in Python and then fail in the server.
    root = tf.Module()
    root.state, root.weights, root.lookups = [encoder.keys, model.table], model.weights, encoder.lookups
    interface = Interface(
        inputs=signatures.inputs(DEFAULT),
        separators={
            feature.name: feature.separator for feature in schema.all if isinstance(feature, IdList | ItemSequence)
        },
        outputs=schema.labels,
        signatures={name: signatures.inputs(name) for name in signatures.columns if name != DEFAULT},
        features_as_of=moment(bundle.snapshot.contents.until) if bundle.snapshot else None,
        vectors={
            column: shape[0] for column, feature in signatures.features.items() if (shape := feature.request_type[1])
        },
        canary=canary or Canary(),
        logged=bundle.logged,
        time_input=REQUEST_TIME if schema.features.time else None,
        most_candidates=MOST_CANDIDATES,
    )
    functions = model.signatures(encoder) | {DESCRIBE: _constant(interface.model_dump_json())}
    tf.saved_model.save(root, str(folder), functions)
    interface.write(folder / INTERFACE)
    plain, rank, *_ = sample_requests(bundle, sample)
    first_row = replace(plain, inputs={name: values[:1] for name, values in plain.inputs.items()})
    with tf.io.TFRecordWriter(str(folder / WARM_UP)) as writer:
        for request in (first_row, plain, rank):
            log = prediction_log_pb2.PredictLog(request=_as_proto(request, signatures))
            writer.write(prediction_log_pb2.PredictionLog(predict_log=log).SerializeToString())


def load_export(folder: Path, schema: Schema, architecture: spec.Model) -> Ranker:
    """Rebuild a ranker from an export's variables, so that a model whose checkpoint is gone can still score records."""
    try:
        with tf.device("CPU"):
            ranker, stored = Ranker(schema, architecture), _variables(folder)
            ranker.key_map = KeyMap(schema.fields, stored.pop("state/0/_keys")[:-1])
            if "state/1/codes" in stored:
                floats = stored.pop("state/1/floats")
                stored["state/1/values"] = np.hstack([stored.pop("state/1/codes") * floats[:, :1], floats[:, 1:]])
            ranker.table = FloatTable(stored.pop("state/1/values"), architecture.vector_width)
            if "state/2" in stored:  # Exports once listed their weights after the keys and the table.
                names = names_by_position(ranker, ranker.weights, len(stored))
                stored = {name: stored[f"state/{at}"] for at, name in enumerate(names, 2)}
            stored = {name.removeprefix("weights/"): array for name, array in stored.items()}
            require_trained(ranker, stored)
            restore(ranker.weights, stored)
    except (tf.errors.OpError, ValueError, RuntimeError, LookupError) as error:
        raise DamagedError(f"The export {folder} is damaged ({error_summary(error)}).") from None
    return ranker


def _variables(folder: Path) -> dict[str, Any]:
    """Read an export's variables, except its lookups. TensorFlow escapes a slash in a name as .S, and a dot as two."""
    reader, suffix = tf.train.load_checkpoint(str(folder / "variables/variables")), "/.ATTRIBUTES/VARIABLE_VALUE"
    keys = (key for key in reader.get_variable_to_shape_map() if key.startswith(("state/", "weights/")))
    return {
        re.sub(r"\.([.S])", lambda escape: escape[1].replace("S", "/"), key.removesuffix(suffix)): reader.get_tensor(
            key
        )
        for key in keys
    }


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
