"""Answers the gRPC calls Predict, GetModelMetadata and GetModelStatus. All others answer UNIMPLEMENTED."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import grpc
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray
from tensorflow.core.framework.types_pb2 import DT_FLOAT, DT_STRING
from tensorflow_serving.apis import get_model_metadata_pb2, get_model_status_pb2, predict_pb2

from freshrank_jobs.server.manager import Manager, measured
from freshrank_jobs.server.servable import (
    DEFAULT_SIGNATURE,
    MAX_NESTING,
    MAX_REQUEST_BYTES,
    MAX_VALUES,
    Servable,
    ServingError,
)

# Most threads only wait for the batch that their request is in.
THREADS = 32


def create_server() -> grpc.Server:
    options = {"grpc.max_receive_message_length": MAX_REQUEST_BYTES, "grpc.so_reuseport": 0}
    return grpc.server(ThreadPoolExecutor(THREADS), options=list(options.items()))


def add_calls(server: grpc.Server, manager: Manager) -> None:
    def handler(answer: Callable[[Manager, Any], Any], request_type: Any) -> Any:
        return grpc.unary_unary_rpc_method_handler(
            partial(_call, answer, manager), request_type.FromString, lambda reply: reply.SerializeToString()
        )

    services = {
        "PredictionService": {
            "Predict": handler(_predict, predict_pb2.PredictRequest),
            "GetModelMetadata": handler(_metadata, get_model_metadata_pb2.GetModelMetadataRequest),
        },
        "ModelService": {"GetModelStatus": handler(_status, get_model_status_pb2.GetModelStatusRequest)},
    }
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler(f"tensorflow.serving.{name}", calls) for name, calls in services.items()]
    )


def _call(answer: Callable[[Manager, Any], Any], manager: Manager, request: Any, context: grpc.ServicerContext) -> Any:
    try:
        if not request.model_spec.name:
            raise ServingError("Missing ModelSpec, or its name")
        return answer(manager, request)
    except ServingError as error:
        context.abort(grpc.StatusCode[error.code], str(error)[:1024])


def _version(spec: Any) -> int | None:
    return spec.version.value if spec.HasField("version") else None


def _resolve(manager: Manager, spec: Any, reply: Any) -> Servable:
    label = spec.version_label if spec.HasField("version_label") else None
    reply.model_spec.version.value, servable = manager.resolve(spec.name, _version(spec), label)
    reply.model_spec.name = spec.name
    return servable


def _predict(manager: Manager, request: Any) -> Any:
    with measured(manager, request.model_spec.name, "GRPC"):
        return _prediction(manager, request)


def _prediction(manager: Manager, request: Any) -> Any:
    reply, signature = predict_pb2.PredictResponse(), request.model_spec.signature_name or DEFAULT_SIGNATURE
    servable, reply.model_spec.signature_name = _resolve(manager, request.model_spec, reply), signature
    types = servable.input_types(signature)
    outputs = servable.predict(
        signature, {name: _array(name, t, types.get(name)) for name, t in request.inputs.items()}
    )
    for name in request.output_filter or outputs:
        if name not in outputs:
            raise ServingError(f"output tensor alias not found in signature: {name}")
        values, tensor = outputs[name], reply.outputs[name]
        if values.dtype not in (np.float32, object):
            raise ServingError(f"The output {name} is {values.dtype}, and this server gives only floats and strings")
        tensor.dtype, field = (DT_STRING, tensor.string_val) if values.dtype == object else (DT_FLOAT, tensor.float_val)
        field.extend(values.ravel().tolist())
        for size in values.shape:
            tensor.tensor_shape.dim.add(size=size)
    return reply


def _array(name: str, tensor: Any, wanted: str | None) -> NDArray[Any]:
    shape = [dim.size for dim in tensor.tensor_shape.dim]
    # A shape alone can ask for any amount of memory, since missing values are filled in.
    if len(shape) > MAX_NESTING or min(shape, default=0) < 0 or math.prod(shape) > MAX_VALUES:
        raise ServingError(f"{name} may have {MAX_NESTING} axes and {MAX_VALUES:,} values, and its shape is {shape}")
    # These are the usual forms of a tensor, and `make_ndarray` takes several times as long to convert them.
    if wanted == "string" and tensor.dtype == DT_STRING and shape == [len(tensor.string_val)]:
        return np.array(tensor.string_val[:], object)
    if wanted == "float32" and tensor.dtype == DT_FLOAT and shape == [len(tensor.float_val)]:
        return np.array(tensor.float_val[:], np.float32)
    try:
        if wanted not in (None, sent := tf.as_dtype(tensor.dtype).name):
            message = f"Expects arg {name} to be {wanted} but {sent} is provided"
            raise ServingError(message.replace("float32", "float"))
        return np.asarray(tf.make_ndarray(tensor))
    except (TypeError, ValueError) as error:
        raise ServingError(f"tensor parsing error: {name}: {error}") from None


def _metadata(manager: Manager, request: Any) -> Any:
    if set(request.metadata_field) != {"signature_def"}:
        raise ServingError("The metadata_field must be signature_def")
    reply = get_model_metadata_pb2.GetModelMetadataResponse()
    signatures = dict(_resolve(manager, request.model_spec, reply).signatures)
    reply.metadata["signature_def"].Pack(get_model_metadata_pb2.SignatureDefMap(signature_def=signatures))
    return reply


def _status(manager: Manager, request: Any) -> Any:
    reply = get_model_status_pb2.GetModelStatusResponse()
    for version, slot in manager.status(request.model_spec.name, _version(request.model_spec)).items():
        status = {"error_code": slot.error.code, "error_message": str(slot.error)} if slot.error else {}
        reply.model_version_status.add(version=version, state=slot.state, status=status)
    return reply
