"""Converts between TensorFlow Serving's JSON and arrays, for floats and strings."""

import base64
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from freshrank_jobs.server.errors import ServingError
from freshrank_jobs.server.limits import MAX_NESTING

Tensors = dict[str, NDArray[Any]]


def parse(body: bytes) -> dict[str, Any]:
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


def decode(request: dict[str, Any], types: Mapping[str, str]) -> Tensors:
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


def encode(request: dict[str, Any], outputs: Tensors) -> str:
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
