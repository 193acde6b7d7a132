"""Answers the REST routes for status, metadata, predictions and metrics."""

import re
import zlib
from dataclasses import dataclass
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse
from google.protobuf.json_format import MessageToDict
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from freshrank_jobs.server import json_tensors, metrics
from freshrank_jobs.server.errors import ServingError
from freshrank_jobs.server.limits import MAX_REQUEST_BYTES
from freshrank_jobs.server.manager import Manager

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
        return Response(metrics.exposition(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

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
    with metrics.measured(manager, target.name, "REST"):
        request = json_tensors.parse(body)
        _, servable = manager.resolve(target.name, target.version, target.label)
        name = request.get("signature_name", "")
        outputs = servable.predict(name, json_tensors.decode(request, servable.input_types(name)))
        return json_tensors.encode(request, outputs)
