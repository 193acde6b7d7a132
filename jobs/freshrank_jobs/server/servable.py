"""One loaded version of a model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

from freshrank.errors import gist
from freshrank_jobs.server.errors import ServingError

DEFAULT_SIGNATURE = "serving_default"
MAX_WARM_UP_RECORDS = 1000


class Servable:
    """Runs in a TF1 session, as the real server does: `tf.saved_model.load` hides faults that fail there."""

    def __init__(self, folder: Path) -> None:
        self._session = tf.compat.v1.Session(graph=tf.Graph())
        try:
            with self._session.graph.as_default():
                self.signatures = tf.compat.v1.saved_model.loader.load(
                    self._session, ["serve"], str(folder)
                ).signature_def
            self._warm_up(folder / "assets.extra" / "tf_serving_warmup_requests")
        except ServingError:
            raise
        except tf.errors.DataLossError as error:
            raise ServingError(gist(error), "DATA_LOSS") from None
        except Exception as error:
            raise ServingError(gist(error), "UNKNOWN") from None

    def signature(self, name: str) -> Any:
        name = name or DEFAULT_SIGNATURE
        if name not in self.signatures:
            raise ServingError(f'Serving signature name: "{name}" not found in signature def')
        return self.signatures[name]

    def predict(self, signature_name: str, inputs: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        signature = self.signature(signature_name)
        if inputs.keys() != set(signature.inputs):
            raise ServingError(f"The inputs are {sorted(inputs)}, but the signature takes {sorted(signature.inputs)}")
        feeds = {signature.inputs[name].name: value for name, value in inputs.items()}
        try:
            return dict(self._session.run({name: info.name for name, info in signature.outputs.items()}, feeds))
        except (tf.errors.InvalidArgumentError, ValueError) as error:
            lines = [line for line in str(error).splitlines() if line.strip()]
            raise ServingError(" ".join(lines)[:1000]) from None

    def _warm_up(self, path: Path) -> None:
        if not path.exists():
            return
        for number, record in enumerate(tf.compat.v1.io.tf_record_iterator(str(path)), 1):
            if number > MAX_WARM_UP_RECORDS:
                raise ServingError(f"Number of warmup records exceeds the maximum ({MAX_WARM_UP_RECORDS})")
            try:
                request = PredictionLog.FromString(record).predict_log.request
            except DecodeError:
                raise ServingError(f"Failed to parse warmup record from {path}") from None
            self.predict(request.model_spec.signature_name, {k: tf.make_ndarray(v) for k, v in request.inputs.items()})
