"""TensorFlow Serving's REST API."""

import json
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

import httpx

from freshrank_client.transport import Input, NotServedError, RankError, Signature


class Rest:
    def __init__(self, url: str, model: str) -> None:
        self._http = httpx.Client(base_url=url, trust_env=False)
        self._path = f"/v1/models/{quote(model, safe='')}"

    def metadata(self, label: str, seconds: float) -> tuple[int, dict[str, Signature]]:
        # An unknown label is answered with 400.
        reply = self._send("GET", f"/labels/{label}/metadata", None, seconds, not_served=(400, 404))
        return int(reply["model_spec"]["version"]), {
            name: Signature({key: _input(tensor) for key, tensor in spec["inputs"].items()}, list(spec["outputs"]))
            for name, spec in reply["metadata"]["signature_def"]["signature_def"].items()
        }

    def predict(
        self, number: int, signature: str, inputs: Mapping[str, list[Any]], seconds: float
    ) -> dict[str, list[Any]] | list[Any]:
        body = json.dumps({"signature_name": signature, "inputs": inputs}, separators=(",", ":"))
        outputs: list[Any] = self._send("POST", f"/versions/{number}:predict", body, seconds, (404,))["outputs"]
        return outputs

    def close(self) -> None:
        self._http.close()

    def _send(self, method: str, suffix: str, body: str | None, seconds: float, not_served: tuple[int, ...]) -> Any:
        try:
            reply = self._http.request(method, self._path + suffix, content=body, timeout=seconds)
            if reply.is_success:
                return reply.json()
        except (httpx.HTTPError, ValueError) as error:
            raise RankError(f"The model server gave no answer ({type(error).__name__}: {error}).") from error
        kind = NotServedError if reply.status_code in not_served else RankError
        raise kind(f"The model server answered {reply.status_code}: {reply.text[:1000]}")


def _input(tensor: dict[str, Any]) -> Input:
    axes = tensor.get("tensor_shape", {}).get("dim", [])
    return Input(tensor["dtype"] == "DT_STRING", int(axes[1]["size"]) if axes[1:] else None)
