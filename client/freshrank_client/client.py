"""Chooses the version for each user, and follows releases and rollbacks without a failed request."""

import hashlib
import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

from freshrank_client.transport import NotServedError, RankError, Transport
from freshrank_client.version import Request, Values, Version, as_text

log = logging.getLogger("freshrank_client")

STABLE, CHALLENGER = "stable", "challenger"
# Labels that are older than the first are read again in the background, and those older than the second before a call.
LABELS_SECONDS, IDLE_SECONDS = 1, 5
BACKGROUND_TIMEOUT_SECONDS, RETRY_SECONDS = 5, 0.01
BACKGROUND_CALLS = 8


@dataclass(frozen=True)
class Ranking:
    """Log `version` and each candidate's score with the impression."""

    version: int
    scores: list[float]  # for the main label, in the order of the candidates
    by_label: dict[str, list[float]]
    is_challenger: bool

    @property
    def order(self) -> list[int]:
        """The candidates' positions, best first."""
        return sorted(range(len(self.scores)), key=lambda at: -self.scores[at])


@dataclass(frozen=True)
class _Labels:
    stable: Version
    challenger: Version | None
    read_at: float


class Client:
    """Threads may share one. Make it after any fork.

    Args:
        url: `grpc://HOST:8500` or `http://HOST:8501`.
        model: The pipeline's name.
        timeout: The seconds that one call of `rank` may wait for the server.
        share: The share of users that get the challenger. By default it is the spec's, which is 0 except in a canary.
        shadow: If given, the challenger also scores the requests that the live model answers, in the background, and
            this is called with the served ranking and then the challenger's.
    """

    def __init__(
        self,
        url: str,
        model: str,
        *,
        timeout: float = 1.0,
        share: float | None = None,
        shadow: Callable[[Ranking, Ranking], object] | None = None,
    ) -> None:
        if share is not None and not 0 <= share <= 1:
            raise ValueError(f"The share must be from 0 to 1, and is {share}.")
        self._transport, self._model = _transport(url, model), model
        self._timeout, self._share, self._shadow = timeout, share, shadow
        self._labels: _Labels | None = None
        self._background, self._room = ThreadPoolExecutor(BACKGROUND_CALLS + 1), threading.Semaphore(BACKGROUND_CALLS)
        self._rereading, self._warned = threading.Semaphore(1), set[object]()

    def rank(self, user: Values, candidates: Sequence[Values]) -> Ranking:
        """Score the candidates. Values go by the spec's column names, and those that a version lacks are not sent.

        Raises:
            RankError: The live model did not answer in time. A challenger's failure is made up for by the live model.
            ValueError: A value cannot be the input that it is given for.
        """
        deadline, labels = time.monotonic() + self._timeout, self._labels
        if labels and time.monotonic() > labels.read_at + IDLE_SECONDS:
            labels = None
        elif labels and time.monotonic() > labels.read_at + LABELS_SECONDS:
            self._later(self._rereading, lambda: self._read_labels(time.monotonic() + BACKGROUND_TIMEOUT_SECONDS))
        while True:
            try:
                return self._ranked(labels or self._read_labels(deadline), user, candidates, deadline)
            except NotServedError as error:  # A release has unloaded it, and perhaps not every replica has followed.
                time.sleep(0 if labels else RETRY_SECONDS)
                if time.monotonic() + 2 * RETRY_SECONDS > deadline or not self._labels:
                    raise RankError(f"No version of {self._model!r} is live on that server. {error}") from None
                labels = None

    def close(self) -> None:
        self._background.shutdown()
        self._transport.close()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _ranked(self, labels: _Labels, user: Values, candidates: Sequence[Values], deadline: float) -> Ranking:
        stable, challenger = labels.stable, labels.challenger
        if not candidates:
            return Ranking(stable.version, [], {label: [] for label in stable.labels}, False)
        request = stable.request(user, candidates)
        is_chosen = challenger is not None and self._is_chosen(challenger, user)
        theirs = self._if_able(challenger, user, candidates, request) if is_chosen or self._shadow else None
        if challenger and theirs and is_chosen:
            try:  # Half of the time is kept for the live model.
                return self._scored(challenger, theirs, len(candidates), (time.monotonic() + deadline) / 2, True)
            except RankError as error:
                self._warn_once(
                    (challenger.number, type(error)), f"The live model stands in for the challenger. {error}"
                )
        ranking = self._scored(stable, request, len(candidates), deadline, False)
        if challenger and theirs and not is_chosen and (shadow := self._shadow):
            until, count = time.monotonic() + BACKGROUND_TIMEOUT_SECONDS, len(candidates)
            self._later(self._room, lambda: shadow(ranking, self._scored(challenger, theirs, count, until, True)))
        return ranking

    def _is_chosen(self, challenger: Version, user: Values) -> bool:
        canary = challenger.description.get("canary", {})
        share = canary.get("share", 0) if self._share is None else self._share
        if 0 < share < 1 and canary.get("user") not in user:
            self._warn_once("split", f"Users are split by the spec's group, {canary.get('user')}, which was not given.")
        who = as_text(user.get(canary.get("user")))
        digest = hashlib.sha256(f"{self._model}:{challenger.version}:{who}".encode()).digest()
        return bool(share >= 1 or (who and int.from_bytes(digest[:4], "big") < share * 2**32))

    def _if_able(
        self, challenger: Version | None, user: Values, candidates: Sequence[Values], stable: Request
    ) -> Request | None:
        """Return the challenger's request, unless it asks for more than the application gives."""
        if challenger is None:
            return None
        try:
            request = challenger.request(user, candidates)
            if lacking := request.missing - stable.missing:
                raise ValueError(f"Version {challenger.version} also needs {', '.join(sorted(lacking))}.")
        except ValueError as error:
            self._warn_once(challenger.number, f"The challenger is left out. {error}")
            return None
        return request

    def _scored(self, version: Version, request: Request, count: int, deadline: float, is_challenger: bool) -> Ranking:
        if request.missing:
            names = ", ".join(sorted(request.missing))
            message = f"The request has no {names}, which version {version.version} therefore scores as unknown."
            if request.unused:
                message += f" It does not use {', '.join(sorted(map(str, request.unused)))}, so check the spelling."
            self._warn_once((version.version, names), message)
        reply = self._transport.predict(version.number, request.signature, request.inputs, _left(deadline))
        outputs = {version.labels[0]: reply} if isinstance(reply, list) else reply
        # Candidates that differ in no input get one score.
        by_label = {label: outputs[label] * (count // len(outputs[label])) for label in version.labels}
        return Ranking(version.version, by_label[version.labels[0]], by_label, is_challenger)

    def _read_labels(self, deadline: float) -> _Labels:
        known = (
            {each.number: each for each in (self._labels.stable, self._labels.challenger) if each}
            if self._labels
            else {}
        )

        def labelled(label: str) -> Version:
            number, signatures = self._transport.metadata(label, _left(deadline))
            if number not in known:
                known[number] = Version.fetch(self._transport, number, signatures, _left(deadline))
            return known[number]

        stable, challenger = labelled(STABLE), None
        with suppress(NotServedError):
            challenger = labelled(CHALLENGER)
        is_other = challenger is not None and challenger.version != stable.version
        self._labels = labels = _Labels(stable, challenger if is_other else None, time.monotonic())
        return labels

    def _later(self, room: threading.Semaphore, work: Callable[[], object]) -> None:
        """Do the work in the background, or drop it if too much of its kind is under way."""

        def run() -> None:
            try:
                work()
            except Exception as error:
                self._warn_once(type(error), f"A call in the background failed: {error!r}")
            finally:
                room.release()

        if room.acquire(blocking=False):
            self._background.submit(run)

    def _warn_once(self, about: object, message: str) -> None:
        if about not in self._warned:
            self._warned.add(about)
            log.warning("%s: %s", self._model, message)


def _transport(url: str, model: str) -> Transport:
    scheme, _, address = url.partition("://")
    if scheme == "grpc":
        from freshrank_client.rpc import Rpc

        return Rpc(address.rstrip("/"), model)
    if scheme in ("http", "https"):
        from freshrank_client.rest import Rest

        return Rest(url, model)
    raise ValueError(f"Give the server as grpc://HOST:PORT or http://HOST:PORT, not {url!r}.")


def _left(deadline: float) -> float:
    if (seconds := deadline - time.monotonic()) <= 0:
        raise RankError("The model server did not answer in time.")
    return seconds
