"""One version of a model: what it asks for, and how a caller's values become that. The MLflow model uses this too."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cached_property, lru_cache, partial
from typing import Any

from freshrank_client import values
from freshrank_client.transport import Signature

DEFAULT, RANK, OVERRIDING, DESCRIBE = "serving_default", "rank", "rank_overriding", "describe"
REQUEST_TIME, LENIENT = "request_time", "lenient_"
Values = Mapping[str, Any]
# No input takes a mapping, so encoding a column fails wherever this stands for a candidate's absent value.
_ABSENT: Values = {}


def lenient_label(column: str) -> str:
    """Name the label by which a server says that, since a rollback, requests may lack this column."""
    return LENIENT + re.sub(r"[^A-Za-z0-9_]", lambda other: other[0].encode().hex(), column)


class Candidates:
    """Gives the columns of a sequence of mappings, or of a data frame of pandas, Polars or Arrow."""

    def __init__(self, rows: Any) -> None:
        if isinstance(rows, Mapping):
            raise ValueError("Pass the candidates as a list with a mapping for each, or as a data frame.")
        self._frame = rows if hasattr(rows, "columns") else None
        if self._frame is None:
            self._rows = [row if type(row) is dict else dict(row) for row in rows]
            self.count, self.names = len(self._rows), frozenset[str]().union(*self._rows)
            return
        names = list(getattr(rows, "column_names", rows.columns))
        self.count, self.names = len(rows), frozenset(names)
        if len(self.names) < len(names):
            raise ValueError(f"The data frame has two columns called {max(names, key=names.count)!r}. Drop one.")

    def column(self, name: str, default: Any) -> list[Any]:
        if self._frame is None:
            return [row.get(name, default) for row in self._rows]
        column = self._frame[name]
        return list(column.to_numpy() if str(getattr(column, "dtype", "")) == "float32" else column)


@dataclass(frozen=True)
class Request:
    signature: str
    inputs: dict[str, list[Any]]  # each has a value for each candidate, or one for all
    excused: frozenset[str]  # the columns that were absent or unfit, and go as missing
    unused: frozenset[str]  # the columns that the version does not take


@dataclass(frozen=True)
class Version:
    number: int  # as the server has it, which for a copy ends in six digits of the version; 0 without a server
    signatures: dict[str, Signature]
    description: dict[str, Any]  # empty for a model of release 0.1

    @property
    def version(self) -> int:
        return self.number % 10**6

    @cached_property
    def labels(self) -> list[str]:
        """The main one is first. A model of release 0.1 does not say which that is, and has them by name."""
        return list(self.description.get("outputs") or sorted(self.signatures[DEFAULT].outputs))

    @cached_property
    def columns(self) -> dict[str, dict[str, str]]:
        """For each signature, map its columns to the names of their inputs."""
        if not self.description:
            return {DEFAULT: {name: name for name in self.signatures[DEFAULT].inputs}}
        return {DEFAULT: self.description["inputs"], **self.description.get("signatures", {})}

    @cached_property
    def time_input(self) -> str | None:
        """Name the input of the time features, if there are any. Without them, a feature may have that name."""
        name: str | None = self.description.get("time_input", REQUEST_TIME)
        return name if name in self.taken else None

    @cached_property
    def needed(self) -> frozenset[str]:
        return frozenset(self.columns.get(RANK, self.columns[DEFAULT])) - {self.time_input}

    @cached_property
    def taken(self) -> frozenset[str]:
        return frozenset[str]().union(*self.columns.values())

    def id_text(self, column: str, value: Any) -> str:
        return values.id_text(value, *self._logged(column))

    def request(
        self, user: Values, candidates: Candidates, is_lenient: Callable[[str], bool] = lambda column: False
    ) -> Request:
        """Raise ValueError for a column that is absent, misspelt or unfit, unless `is_lenient` excuses it."""
        passed, needed = candidates.names.union(user), self.needed
        unused, whole_rows = passed - self.taken, self.columns[DEFAULT].keys() - {self.time_input}
        if not needed <= passed and whole_rows <= passed:  # With every joined column, no table's key is needed.
            needed = frozenset(whole_rows)
        if absent := [column for column in sorted(needed - passed) if not is_lenient(column)]:
            raise self._refusal(f"needs {', '.join(absent)}. Pass None for a value that is missing", unused)
        for name, column in _misspelt(unused, self.taken - passed) if unused else ():
            if not (is_lenient(name) or is_lenient(column)):
                raise self._refusal(f"takes {column}, not {name}. If {name} is meant, pass {column}=None beside it")
        signature = RANK if RANK in self.columns else DEFAULT
        if OVERRIDING in self.columns and passed & (self.taken - self.columns[RANK].keys()):
            signature = OVERRIDING
        inputs, excused = {}, set(needed - passed)
        for column, name in self.columns[signature].items():
            shared = user.get(column, _ABSENT if column in needed and column in passed else None)
            if column in candidates.names:
                cells = candidates.column(column, shared)
            else:
                cells = [shared] * (candidates.count if signature == DEFAULT else 1)
            try:
                inputs[name] = list(map(self._encoders[column], cells))
            except (TypeError, ValueError, ArithmeticError):
                inputs[name] = [self._checked(column, cell, at, is_lenient) for at, cell in enumerate(cells)]
                excused.add(column)
        return Request(signature, inputs, frozenset(excused), unused)

    def _checked(self, column: str, cell: Any, at: int, is_lenient: Callable[[str], bool]) -> Any:
        problem = f"needs {column}, which the candidate at index {at} lacks. Pass None for a value that is missing"
        try:
            if cell is not _ABSENT:
                return self._encoders[column](cell)
        except (TypeError, ValueError, ArithmeticError) as error:
            problem = f"cannot take {cell!r:.80} as {column}: {error}"
        if not is_lenient(column):
            raise self._refusal(problem) from None
        return self._encoders[column](None)

    def _refusal(self, problem: str, unused: Iterable[str] = ()) -> ValueError:
        others = ", ".join(sorted(map(str, unused)))
        hint = f" It does not take {others:.200}, so check the spelling." if others else ""
        return ValueError(f"{f'Version {self.version}' if self.number else 'The model'} {problem}.{hint}")

    @cached_property
    def _encoders(self) -> dict[str, Callable[[Any], Any]]:
        return {
            column: self._encoder(column, signature, name)
            for signature, columns in self.columns.items()
            for column, name in columns.items()
        }

    def _encoder(self, column: str, signature: str, name: str) -> Callable[[Any], Any]:
        wanted, (logged, zone) = self.signatures[signature].inputs[name], self._logged(column)
        if length := wanted.length or self.description.get("vectors", {}).get(column):
            return partial(values.vector, length=length)
        if not wanted.is_text:
            return partial(values.number, logged=logged) if logged else values.number
        if separator := self.description.get("separators", {}).get(column):
            return lambda cell: values.list_text(cell, separator, logged, zone)
        convert = values.time_text if column == self.time_input else values.id_text
        return lambda cell: convert(cell, logged, zone)

    def _logged(self, column: str) -> tuple[str, str]:
        logged = self.description.get("logged", {})
        return logged.get("types", {}).get(column, ""), logged.get("timezone", "UTC")


@lru_cache(256)
def _misspelt(names: frozenset[str], columns: frozenset[str]) -> list[tuple[str, str]]:
    """Pair each name with the columns from which it is about one slip of the keyboard away."""

    def is_slip(name: str, column: str) -> bool:
        starts_alike = name[:1] == column[:1] and re.findall(r"\d+", name) == re.findall(r"\d+", column)
        longest = max(len(name), len(column))
        same = sum(block.size for block in SequenceMatcher(None, name, column).get_matching_blocks())
        return starts_alike and longest >= 5 and longest - same <= 1

    pairs = ((name, column) for name in sorted(map(str, names)) for column in sorted(columns))
    return [(name, column) for name, column in pairs if is_slip(name.lower(), column.lower())]
