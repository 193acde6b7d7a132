"""One version on the server: what it asks for, and how an application's values become that."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from freshrank_client.transport import Input, Signature, Transport

DEFAULT, RANK, OVERRIDING, DESCRIBE = "serving_default", "rank", "rank_overriding", "describe"
REQUEST_TIME = "request_time"
LENIENT = "lenient_"
Values = Mapping[str, Any]


def lenient_label(column: str) -> str:
    """Name the label by which a server says that, since a rollback, requests may lack this column."""
    return LENIENT + re.sub(r"[^A-Za-z0-9_]", lambda other: other[0].encode().hex(), column)


@dataclass(frozen=True)
class Request:
    signature: str
    inputs: dict[str, list[Any]]
    missing: frozenset[str]  # the columns that the version asks for, and the application did not give
    unused: frozenset[str]  # the other way round


@dataclass(frozen=True)
class Version:
    number: int  # as the server has it, which for a copy ends in six digits of the version
    signatures: dict[str, Signature]
    description: dict[str, Any]  # empty for a model of release 0.1

    @classmethod
    def fetch(cls, transport: Transport, number: int, signatures: dict[str, Signature], seconds: float) -> "Version":
        if DESCRIBE not in signatures:
            return cls(number, signatures, {})
        reply = transport.predict(number, DESCRIBE, {"ignored": [""]}, seconds)
        return cls(number, signatures, json.loads((reply if isinstance(reply, list) else reply["interface"])[0]))

    @property
    def version(self) -> int:
        return self.number % 10**6

    @property
    def labels(self) -> list[str]:
        """The main one is first. A model of release 0.1 does not say which that is, and has them by name."""
        return list(self.description.get("outputs") or sorted(self.signatures[DEFAULT].outputs))

    def request(self, user: Values, candidates: Sequence[Values]) -> Request:
        of_candidates = set().union(*candidates)
        given, signature = of_candidates | set(user), RANK if RANK in self.signatures else DEFAULT
        required = self._columns(signature).keys()
        if OVERRIDING in self.signatures and given & (self._columns(OVERRIDING).keys() - required):
            signature = OVERRIDING
        inputs, columns = {}, self._columns(signature)
        for column, name in columns.items():
            wanted, shared = self._input(signature, column, name), user.get(column)
            if column in of_candidates or signature == DEFAULT:
                inputs[name] = [self._encoded(column, wanted, each.get(column, shared)) for each in candidates]
            else:
                inputs[name] = [self._encoded(column, wanted, shared)]
        unused = given - columns.keys()
        return Request(signature, inputs, frozenset(required - given - {REQUEST_TIME}), frozenset(unused))

    def _columns(self, signature: str) -> dict[str, str]:
        """Map each column to the name of its input."""
        if not self.description:
            return {name: name for name in self.signatures[signature].inputs}
        return dict(self.description["inputs"] if signature == DEFAULT else self.description["signatures"][signature])

    def _input(self, signature: str, column: str, name: str) -> Input:
        own = self.signatures[signature].inputs[name]
        return Input(own.is_text, own.length or self.description.get("vectors", {}).get(column))

    def _encoded(self, column: str, wanted: Input, value: Any) -> Any:
        value = value.tolist() if hasattr(value, "tolist") else value  # NumPy's arrays and numbers
        try:
            if wanted.is_text:
                return self._joined(column, value) if isinstance(value, list | tuple | set) else as_text(value)
            if wanted.length is None:
                return _number(value)
            if len(numbers := [None] * wanted.length if value is None else value) != wanted.length:
                raise ValueError(f"it takes {wanted.length} numbers")
            return [_number(each) for each in numbers]
        except (TypeError, ValueError) as error:
            raise ValueError(f"Version {self.version} cannot take {value!r:.80} as {column}: {error}.") from None

    def _joined(self, column: str, items: Any) -> str:
        separator: str | None = self.description.get("separators", {}).get(column)
        if separator is None:
            raise ValueError("it takes a single value or text")
        if any(separator in text for text in map(as_text, items)):
            raise ValueError(f"an item has the separator {separator!r} in it")
        return separator.join(map(as_text, items))


def as_text(value: Any) -> str:
    """Write a value as the logs' reader does."""
    if isinstance(value, str):
        return value
    if value is None or value != value:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, datetime):
        return str(math.floor(_number(value)))
    if isinstance(value, bytes | Mapping):
        raise TypeError("it takes text or a number")
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _number(value: Any) -> float:
    if isinstance(value, datetime):
        if value.tzinfo is None:
            raise ValueError("a time needs its zone")
        return value.timestamp()
    return math.nan if value is None else float(value)
