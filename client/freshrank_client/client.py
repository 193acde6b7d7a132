"""Chooses the version for each user, and follows releases and rollbacks without a failed request."""

import hashlib
import json
import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from freshrank_client.transport import NotServedError, RankError, Signature, Transport
from freshrank_client.version import DESCRIBE, Candidates, Request, Values, Version, lenient_label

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
    lenient: set[str]  # the columns that requests are known to be excused from, since a rollback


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

    def rank(self, user: Values, candidates: Sequence[Values] | Any) -> Ranking:
        """Score the candidates, which are mappings or a data frame. Values go by the spec's column names.

        None means that a value is missing. The columns that a version does not take are not sent to it.

        Raises:
            RankError: The live model did not answer in time. A challenger's failure is made up for by the live model.
            ValueError: An input is absent or misspelt, a value does not fit its input, or the candidates are too many.
        """
        user, columns = dict(user), Candidates(candidates)
        deadline, labels = time.monotonic() + self._timeout, self._labels
        if labels and time.monotonic() > labels.read_at + IDLE_SECONDS:
            labels = None
        elif labels and time.monotonic() > labels.read_at + LABELS_SECONDS:
            self._later(self._rereading, lambda: self._read_labels(time.monotonic() + BACKGROUND_TIMEOUT_SECONDS))
        while True:
            try:
                return self._ranked(labels or self._read_labels(deadline), user, columns, deadline)
            except ValueError:
                if not labels:  # Otherwise a version that takes the request may have gone live since they were read.
                    raise
                labels = None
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

    def _ranked(self, labels: _Labels, user: Values, candidates: Candidates, deadline: float) -> Ranking:
        stable, challenger, count = labels.stable, labels.challenger, candidates.count
        if not count:
            return Ranking(stable.version, [], {label: [] for label in stable.labels}, False)
        if count > (most := stable.description.get("most_candidates") or count):
            raise ValueError(f"A request may have {most:,} candidates, and this has {count:,}. Send them in parts.")
        request = stable.request(user, candidates, partial(self._is_lenient, labels, deadline))
        self._warn_of(labels, request)
        is_chosen = challenger is not None and self._is_chosen(challenger, user)
        is_asked = is_chosen or self._shadow
        challenge = self._if_able(challenger, user, candidates) if challenger and is_asked else None
        if challenger and challenge and is_chosen:
            try:  # Half of the time is kept for the live model.
                return self._scored(challenger, challenge, count, (time.monotonic() + deadline) / 2, True)
            except RankError as error:
                about = challenger.number, type(error)
                self._warn_once(about, f"The live model stands in for the challenger. {error}")
        ranking = self._scored(stable, request, count, deadline, False)
        if challenger and challenge and not is_chosen and (shadow := self._shadow):
            until = time.monotonic() + BACKGROUND_TIMEOUT_SECONDS
            self._later(self._room, lambda: shadow(ranking, self._scored(challenger, challenge, count, until, True)))
        return ranking

    def _is_chosen(self, challenger: Version, user: Values) -> bool:
        canary = challenger.description.get("canary", {})
        share = canary.get("share", 0) if self._share is None else self._share
        if 0 < share < 1 and canary.get("user") not in user:
            self._warn_once("split", f"Users are split by the spec's group, {canary.get('user')}, which was not given.")
        who = ""
        with suppress(TypeError, ValueError):  # A canary must fail no request that the live model takes.
            who = challenger.id_text(canary.get("user"), user.get(canary.get("user")))
        digest = hashlib.sha256(f"{self._model}:{challenger.version}:{who}".encode()).digest()
        return bool(share >= 1 or (who and int.from_bytes(digest[:4], "big") < share * 2**32))

    def _is_lenient(self, labels: _Labels, deadline: float, column: str) -> bool:
        """Say whether the live model came back by a rollback from a version that differed in this column."""
        if column not in labels.lenient:
            with suppress(NotServedError):
                self._transport.metadata(lenient_label(column), _left(deadline))
                labels.lenient.add(column)
        return column in labels.lenient

    def _warn_of(self, labels: _Labels, request: Request) -> None:
        version = labels.stable.version
        if request.excused:
            names = ", ".join(sorted(request.excused))
            self._warn_once((version, names), f"Since a rollback, version {version} scores {names} as missing.")
        if request.unused and (version, "unused") not in self._warned:
            names = ", ".join(sorted(map(str, request.unused)))
            self._warn_once((version, "unused"), f"Version {version} does not take {names:.200}.", logging.INFO)

    def _if_able(self, challenger: Version, user: Values, candidates: Candidates) -> Request | None:
        """Return the challenger's request, unless it asks for more than the application gives."""
        try:
            return challenger.request(user, candidates)
        except ValueError as error:
            self._warn_once(challenger.number, f"The challenger is left out. {error}")
            return None

    def _scored(self, version: Version, request: Request, count: int, deadline: float, is_challenger: bool) -> Ranking:
        reply = self._transport.predict(version.number, request.signature, request.inputs, _left(deadline))
        outputs = {version.labels[0]: reply} if isinstance(reply, list) else reply
        # Candidates that differ in no input get one score.
        by_label = {label: outputs[label] * (count // len(outputs[label])) for label in version.labels}
        return Ranking(version.version, by_label[version.labels[0]], by_label, is_challenger)

    def _read_labels(self, deadline: float) -> _Labels:
        before = self._labels
        known = {read.number: read for read in (before.stable, before.challenger) if read} if before else {}

        def labelled(label: str) -> Version:
            number, signatures = self._transport.metadata(label, _left(deadline))
            if number not in known:
                known[number] = Version(number, signatures, self._description(number, signatures, deadline))
            return known[number]

        stable, challenger = labelled(STABLE), None
        with suppress(NotServedError):
            challenger = labelled(CHALLENGER)
        is_other = challenger is not None and challenger.version != stable.version
        lenient = set[str]()
        if before and before.stable.version == stable.version:
            lenient = before.lenient
        elif before and before.stable.version > stable.version:  # Another replica may not have the labels yet.
            lenient = before.lenient | (before.stable.needed ^ stable.needed)
        self._labels = labels = _Labels(stable, challenger if is_other else None, time.monotonic(), lenient)
        return labels

    def _description(self, number: int, signatures: dict[str, Signature], deadline: float) -> dict[str, Any]:
        if DESCRIBE not in signatures:
            return {}
        reply = self._transport.predict(number, DESCRIBE, {"ignored": [""]}, _left(deadline))
        return dict(json.loads((reply if isinstance(reply, list) else reply["interface"])[0]))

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

    def _warn_once(self, about: object, message: str, level: int = logging.WARNING) -> None:
        if about not in self._warned:
            self._warned.add(about)
            log.log(level, "%s: %s", self._model, message)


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
