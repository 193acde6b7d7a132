"""A client of TensorFlow Serving's REST API."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import httpx

from freshrank.errors import FreshrankError, error_summary

STABLE, CHALLENGER = "stable", "challenger"
STABLE_ROUTE, CHALLENGER_ROUTE, UNLABELLED_ROUTE = f"/labels/{STABLE}", f"/labels/{CHALLENGER}", ""


@dataclass(frozen=True)
class VersionState:
    state: str
    error: str | None


class ServingClient:
    def __init__(self, url: str, model: str) -> None:
        # Loading the certificates takes longer than a rollback's requests.
        secure = url.lower().startswith("https")
        self._http = httpx.Client(base_url=url, timeout=httpx.Timeout(60, connect=5), trust_env=False, verify=secure)
        self._path = f"/v1/models/{model}"
        self.address = str(self._http.base_url.copy_with(userinfo=b""))

    @classmethod
    def each(cls, urls: str, model: str) -> list["ServingClient"]:
        """Make a client for each of these comma-separated addresses."""
        return [cls(url.strip(), model) for url in urls.split(",")]

    def state(self, version: int) -> VersionState | None:
        """Return the version's state, or None until the server has noticed the version."""
        reply = self._send("GET", f"/versions/{version}")
        if reply.status_code == httpx.codes.NOT_FOUND:
            return None
        entry = self._content(reply)["model_version_status"][0]
        code = entry["status"]["error_code"]
        return VersionState(entry["state"], None if code == "OK" else entry["status"]["error_message"] or code)

    def answering(self, route: str = STABLE_ROUTE) -> int | None:
        """Return the version that requests reach. It asks for metadata, because the status route ignores labels."""
        reply = self._send("GET", f"{route}/metadata")
        if reply.status_code in (httpx.codes.BAD_REQUEST, httpx.codes.NOT_FOUND):
            return None
        return int(self._content(reply)["model_spec"]["version"])

    def predict(
        self, columns: Mapping[str, object], labels: Sequence[str], route: str = STABLE_ROUTE, signature: str = ""
    ) -> dict[str, list[float]]:
        # Missing numbers travel as bare NaN, which the server reads and httpx's own encoder refuses.
        reply = self._send("POST", f"{route}:predict", json.dumps({"signature_name": signature, "inputs": columns}))
        outputs = self._content(reply)["outputs"]
        return {label: outputs[label] for label in labels} if isinstance(outputs, dict) else {labels[0]: outputs}

    def refusal_of(self, rows: Sequence[Mapping[str, object]], route: str, signature: str) -> str | None:
        """Return why the request is refused, if it is. As over gRPC, rows may have no input too many or too few."""
        reply = self._send("POST", f"{route}:predict", json.dumps({"signature_name": signature, "instances": rows}))
        if reply.status_code == httpx.codes.BAD_REQUEST:
            return str(reply.json()["error"])
        self._content(reply)
        return None

    def _send(self, method: str, suffix: str, body: str | None = None) -> httpx.Response:
        try:
            return self._http.request(method, self._path + suffix, content=body)
        except httpx.HTTPError as error:
            raise FreshrankError(
                f"The model server at {self.address} does not answer ({error_summary(error)}). "
                "Start it, or check FRESHRANK_SERVING_URL."
            ) from None

    def _content(self, reply: httpx.Response) -> Any:
        try:
            return reply.raise_for_status().json()
        except (httpx.HTTPStatusError, ValueError):
            raise FreshrankError(
                f"The model server at {self.address} answered {reply.status_code}: {reply.text[:400]}"
            ) from None
