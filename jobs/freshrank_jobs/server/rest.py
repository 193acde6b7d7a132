"""Answers the REST routes for status, metadata, predictions and metrics, in TensorFlow Serving's JSON."""

import base64
import json
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse
from google.protobuf.json_format import MessageToDict
from numpy.typing import NDArray
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from freshrank_jobs.server.manager import Manager, exposition, measured
from freshrank_jobs.server.servable import MAX_NESTING, MAX_REQUEST_BYTES, ServingError, Tensors

_ROUTE = re.compile(
    r"/v1/models(?:/(?P<name>[^/:]+))?(?:/versions/(?P<version>[0-9]+)|/labels/(?P<label>[^/:]+))?"
    r"(?P<action>/metadata|:predict)?"
)


@dataclass(frozen=True)
class Target:
    name: str
    version: int | None
    label: str | None


def create_app(manager: Manager) -> FastAPI:
    app = FastAPI(openapi_url=None)

    @app.api_route("/v1/{_:path}", methods=["GET", "POST"])
    async def answer(request: Request) -> Response:
        try:
            action, target = _route(request.method, request.scope["path"])
            if action == ":predict":
                reply = await run_in_threadpool(_predict, manager, target, await _body(request))
                return Response(reply, media_type="application/json")
            return JSONResponse(_metadata(manager, target) if action else _status(manager, target))
        except ServingError as error:
            return JSONResponse({"error": str(error).encode(errors="replace").decode()}, error.http_status)

    @app.get("/monitoring/prometheus/metrics")
    def scrape() -> Response:
        return Response(exposition(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return app


def _route(method: str, path: str) -> tuple[str | None, Target]:
    match = _ROUTE.fullmatch(path)
    if not match or (match["action"] == ":predict") != (method == "POST"):
        raise ServingError(f"Malformed request: {method} {path}")
    if not match["name"]:
        raise ServingError("Missing model name in request.")
    if match["version"] and (len(match["version"]) > 19 or int(match["version"]) >= 2**63):
        raise ServingError(f"Failed to convert version: {match['version']} to numeric.")
    return match["action"], Target(match["name"], int(match["version"]) if match["version"] else None, match["label"])


async def _body(request: Request) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_REQUEST_BYTES:
            break
    if request.headers.get("content-encoding") == "gzip" and len(body) <= MAX_REQUEST_BYTES:
        try:
            body[:] = zlib.decompressobj(wbits=31).decompress(body, MAX_REQUEST_BYTES + 1)
        except zlib.error as error:
            raise ServingError(f"The body is not gzip: {error}") from None
    if len(body) > MAX_REQUEST_BYTES:
        raise ServingError(f"The request is over {MAX_REQUEST_BYTES >> 20} MiB. Send fewer rows.", "RESOURCE_EXHAUSTED")
    return bytes(body)


def _status(manager: Manager, target: Target) -> dict[str, Any]:
    entries = [
        {
            "version": str(version),
            "state": slot.state,
            "status": {"error_code": slot.error.code if slot.error else "OK", "error_message": str(slot.error or "")},
        }
        for version, slot in manager.status(target.name, target.version).items()
    ]
    return {"model_version_status": entries}


def _metadata(manager: Manager, target: Target) -> dict[str, Any]:
    version, servable = manager.resolve(target.name, target.version, target.label)
    signatures = {
        name: MessageToDict(signature, always_print_fields_with_no_presence=True, preserving_proto_field_name=True)
        for name, signature in servable.signatures.items()
    }
    return {
        "model_spec": {"name": target.name, "signature_name": "", "version": str(version)},
        "metadata": {"signature_def": {"signature_def": signatures}},
    }


def _predict(manager: Manager, target: Target, body: bytes) -> str:
    with measured(manager, target.name, "REST"):
        request = _parse(body)
        _, servable = manager.resolve(target.name, target.version, target.label)
        name = request.get("signature_name", "")
        outputs = servable.predict(name, _decode(request, servable.input_types(name)))
        return _encode(request, outputs)


def _parse(body: bytes) -> dict[str, Any]:
    if not body.strip():
        raise ServingError("JSON Parse error: The document is empty")
    try:
        request = json.loads(body)
    except RecursionError:
        raise ServingError(f"JSON Parse error: The document is nested more than {MAX_NESTING} deep") from None
    except ValueError as error:
        raise ServingError(f"JSON Parse error: Invalid value. {error}") from None
    if not isinstance(request, dict):
        raise ServingError("JSON Value Is not object")
    if not isinstance(request.get("signature_name", ""), str):
        raise ServingError("'signature_name' key must be a string value.")
    if "instances" in request and "inputs" in request:
        raise ServingError("Not formatted correctly: expecting only 'instances' or 'inputs', not both")
    if "instances" not in request and "inputs" not in request:
        raise ServingError("Missing 'inputs' or 'instances' key")
    return request


def _decode(request: dict[str, Any], types: Mapping[str, str]) -> Tensors:
    """Convert a request to an array for each input. `types` gives each input's type: `float32` or `string`."""
    columns = _from_rows(request["instances"], types) if "instances" in request else request["inputs"]
    if not _is_object(columns):
        if len(types) > 1:
            raise ServingError("inputs is a plain value/list, but expecting an object as multiple input tensors")
        columns = dict.fromkeys(types, columns)
    for name in types:
        if name not in columns:
            raise ServingError(f"Missing named input: {name} in 'inputs' object.")
    return {name: _tensor(name, columns[name], kind) for name, kind in types.items()}


def _encode(request: dict[str, Any], outputs: Tensors) -> str:
    values = {name: _shortened(tensor) for name, tensor in outputs.items()}
    bare = next(iter(values.values())) if len(values) == 1 else None
    if "inputs" in request:
        return json.dumps({"outputs": values if bare is None else bare})
    if len({tensor.shape[:1] for tensor in outputs.values()} | {(len(request["instances"]),)}) > 1:
        raise ServingError("Outputs have inconsistent batch size")
    rows = [dict(zip(values, row, strict=True)) for row in zip(*values.values(), strict=True)]
    return json.dumps({"predictions": rows if bare is None else bare})


def _is_object(value: object) -> bool:
    return isinstance(value, dict) and value.keys() != {"b64"}


def _from_rows(rows: object, types: Mapping[str, str]) -> Any:
    if not isinstance(rows, list) or not rows:
        raise ServingError("No values in 'instances' array")
    named = _is_object(rows[0])
    for row in rows:
        if _is_object(row) != named:
            raise ServingError("Expecting object but got list" if named else "Expecting value/list but got object")
        if named and (extra := row.keys() - types.keys()):
            raise ServingError(f"JSON object: does not have named input: {min(extra)}")
        if named and len(row) < len(types):
            raise ServingError(f"JSON object: keys must be equal to: {','.join(types)}")
    return {name: [row[name] for row in rows] for name in types} if named else rows


def _tensor(name: str, value: object, kind: str) -> NDArray[Any]:
    shape: list[int] = []
    level = [value]
    while any(isinstance(item, list) for item in level):
        lists = [item for item in level if isinstance(item, list)]
        if len(shape) == MAX_NESTING:
            raise ServingError(f"{name} is nested more than {MAX_NESTING} deep")
        if len(lists) < len(level):
            raise ServingError(f"Expecting shape to be the same in every row of {name}")
        if len(set(map(len, lists))) > 1:
            raise ServingError(f"Expecting tensor size to be the same in every row of {name}")
        shape.append(len(lists[0]))
        level = [inner for item in lists for inner in item]
    if kind == "string":
        return np.array([_text(name, item) for item in level], object).reshape(shape)
    if kind != "float32":
        raise ServingError(f"The input {name} is {kind}, and this server takes only floats and strings")
    for item in level:
        if type(item) not in (int, float):
            raise _wrong_type(name, item, "float")
    with np.errstate(over="ignore"):
        return np.array([float(str(item)) if type(item) is int else item for item in level], np.float32).reshape(shape)


def _text(name: str, item: Any) -> bytes:
    try:
        if isinstance(item, str):
            return item.encode()
        if isinstance(item, dict) and not _is_object(item):
            return base64.b64decode(item["b64"], validate=True)
    except (ValueError, TypeError):
        pass
    raise _wrong_type(name, item, "string")


def _wrong_type(name: str, item: object, kind: str) -> ServingError:
    return ServingError(f"JSON Value: {json.dumps(item):.80} in {name} is not of expected type: {kind}")


def _shortened(tensor: NDArray[Any]) -> Any:
    """Return nested lists in which each float has the fewest digits that give back the same float32."""
    if tensor.dtype == object:
        return np.vectorize(bytes.decode, [object])(tensor).tolist()
    return tensor.astype(str).astype(np.float64).tolist()
