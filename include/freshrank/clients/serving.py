"""A client of TensorFlow Serving's REST API."""

import json
import socket
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import httpx

from freshrank.errors import FreshrankError, error_summary

STABLE, CHALLENGER = "stable", "challenger"
STABLE_ROUTE, CHALLENGER_ROUTE, UNLABELLED_ROUTE = f"/labels/{STABLE}", f"/labels/{CHALLENGER}", ""
# Every address that such a URL's host has is a server. A headless Service of Kubernetes has one for each ready replica.
EVERY_ADDRESS = "dns+"
# A replica that has gone may be listed until Kubernetes has noticed and DNS caches have expired.
UNLISTING_SECONDS = 90


class ReplicaGoneError(FreshrankError):
    """A replica no longer answers, and is no longer listed."""


@dataclass(frozen=True)
class VersionState:
    state: str
    error: str | None


class ServingClient:
    def __init__(self, url: str, model: str, group: str | None = None) -> None:
        self._group = None if group == EVERY_ADDRESS + url else group
        # Loading the certificates takes longer than a rollback's requests.
        secure = url.lower().startswith("https")
        self._http = httpx.Client(base_url=url, timeout=httpx.Timeout(60, connect=5), trust_env=False, verify=secure)
        self._path = f"/v1/models/{model}"
        self.address = str(self._http.base_url.copy_with(userinfo=b""))

    @classmethod
    def each(cls, urls: str, model: str) -> list["ServingClient"]:
        """Make a client for each server that these comma-separated URLs stand for at this moment."""
        clients = []
        for url in map(str.strip, urls.split(",")):
            is_group = url.startswith(EVERY_ADDRESS)
            clients += [cls(replica, model, url) for replica in _replicas(url)] if is_group else [cls(url, model)]
        return clients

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
            self._raise_if_gone()
            raise FreshrankError(
                f"The model server at {self.address} does not answer ({error_summary(error)}). "
                "Start it, or check FRESHRANK_SERVING_URL."
            ) from None

    def _raise_if_gone(self) -> None:
        give_up = time.monotonic() + UNLISTING_SECONDS
        while self._group and time.monotonic() < give_up:
            if self._http.base_url.host not in (httpx.URL(replica).host for replica in _replicas(self._group)):
                raise ReplicaGoneError(
                    f"The model server at {self.address} has gone. If it was scaled away, a retry passes. "
                    "If it crashed while it loaded a model, give the servers more memory."
                )
            time.sleep(1)

    def _content(self, reply: httpx.Response) -> Any:
        try:
            return reply.raise_for_status().json()
        except (httpx.HTTPStatusError, ValueError):
            raise FreshrankError(
                f"The model server at {self.address} answered {reply.status_code}: {reply.text[:400]}"
            ) from None


def _replicas(group: str) -> list[str]:
    url = httpx.URL(group.removeprefix(EVERY_ADDRESS))
    try:
        addresses = socket.getaddrinfo(url.host, None, type=socket.SOCK_STREAM)
    except OSError:  # None is ready. That is met like a server that is down, which must not stop a rollback.
        return [group.removeprefix(EVERY_ADDRESS)]
    return sorted({str(url.copy_with(host=address[0])) for *_, address in addresses})
