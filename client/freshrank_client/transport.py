"""What the client needs of a model server, whichever protocol it speaks."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol


class RankError(Exception):
    """The server refused the request, or did not answer in time."""


class NotServedError(RankError):
    """The server does not have that model, version or label, at least for now."""


@dataclass(frozen=True)
class Input:
    is_text: bool
    length: int | None = None  # of a vector


@dataclass(frozen=True)
class Signature:
    inputs: dict[str, Input]
    outputs: list[str]


class Transport(Protocol):
    def metadata(self, label: str, seconds: float) -> tuple[int, dict[str, Signature]]:
        """Return the number under which the server has the labelled version, and that version's signatures."""

    def predict(
        self, number: int, signature: str, inputs: Mapping[str, list[Any]], seconds: float
    ) -> dict[str, list[Any]] | list[Any]:
        """Return each output's values. A single output may come without its name."""

    def close(self) -> None: ...
