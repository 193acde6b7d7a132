"""TensorFlow Serving's gRPC API."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

import grpc

from freshrank_client.messages import DT_FLOAT, DT_STRING, message_class
from freshrank_client.transport import Input, NotServedError, RankError, Signature

_PREDICT_REQUEST, _METADATA_REQUEST = message_class("PredictRequest"), message_class("MetadataRequest")
# By default a channel waits for up to two minutes before it tries a restarted server again.
_OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.max_reconnect_backoff_ms", 1000)]


class Rpc:
    def __init__(self, address: str, model: str) -> None:
        self._channel, self._model = grpc.insecure_channel(address, _OPTIONS), model
        self._predict = self._method("Predict", "PredictResponse")
        self._metadata = self._method("GetModelMetadata", "MetadataResponse")

    def metadata(self, label: str, seconds: float) -> tuple[int, dict[str, Signature]]:
        spec = {"name": self._model, "version_label": label}
        request = _METADATA_REQUEST(model_spec=spec, metadata_field=["signature_def"])
        reply = _call(self._metadata, request, seconds, ("NOT_FOUND", "INVALID_ARGUMENT"))
        entries = reply.metadata[0].value.value.signature_def
        return reply.model_spec.version.value, {entry.key: _signature(entry.value) for entry in entries}

    def predict(
        self, number: int, signature: str, inputs: Mapping[str, list[Any]], seconds: float
    ) -> dict[str, list[Any]]:
        spec = {"name": self._model, "version": {"value": number}, "signature_name": signature}
        request = _PREDICT_REQUEST(model_spec=spec)
        for name, values in inputs.items():
            _fill(request.inputs.add(key=name).value, values)
        reply = _call(self._predict, request, seconds, ("NOT_FOUND",))
        return {entry.key: _values(entry.value) for entry in reply.outputs}

    def close(self) -> None:
        self._channel.close()

    def _method(self, name: str, reply: str) -> Any:
        path = f"/tensorflow.serving.PredictionService/{name}"
        return self._channel.unary_unary(path, lambda sent: sent.SerializeToString(), message_class(reply).FromString)


def _call(method: Any, request: Any, seconds: float, not_served: tuple[str, ...]) -> Any:
    try:
        return method(request, timeout=seconds)
    except grpc.RpcError as error:
        kind = NotServedError if error.code().name in not_served else RankError
        raise kind(f"The model server answered {error.code().name}: {error.details()}") from error


def _signature(message: Any) -> Signature:
    inputs = {entry.key: _input(entry.value) for entry in message.inputs}
    return Signature(inputs, [entry.key for entry in message.outputs])


def _input(tensor: Any) -> Input:
    axes = tensor.tensor_shape.dim
    return Input(tensor.dtype == DT_STRING, axes[1].size if axes[1:] else None)


def _fill(tensor: Any, values: list[Any]) -> None:
    tensor.tensor_shape.dim.add(size=len(values))
    if isinstance(values[0], list):
        tensor.tensor_shape.dim.add(size=len(values[0]))
        values = list(chain(*values))
    tensor.dtype, field = (DT_STRING, tensor.string_val) if isinstance(values[0], str) else (DT_FLOAT, tensor.float_val)
    field.extend(values)


def _values(tensor: Any) -> list[Any]:
    if tensor.tensor_content:
        raise RankError("Start the model server without --enable_serialization_as_tensor_content, or call it by REST.")
    return list(tensor.string_val or tensor.float_val)
