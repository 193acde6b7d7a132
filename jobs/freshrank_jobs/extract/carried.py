"""Works out which features an export can look up in the joined tables, so that callers need send only the keys."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from freshrank.records.signatures import JoinedTable
from freshrank.spec import Spec
from freshrank.spec.names import mentioned

# An expression with one of these gives other values at another time, or among other rows.
_UNSTEADY = re.compile(
    r"\b(over|now|rand|randn|random|uniform|uuid|shuffle|curdate|localtimestamp)\s*\(|\bcurrent_|\bunix_timestamp\s*\(\s*\)",
    re.IGNORECASE,
)


class JoinUse(NamedTuple):
    """Some of the columns that one table supplies."""

    features: Collection[str] = ()  # those that features rest on
    served: Collection[str] = ()  # those that only the export looks up, so that rows get them from the served copy
    suspects: Collection[str] = ()  # those of features that are not trusted


class Origins:
    """Knows which table each column comes from. `joined` has the columns of each of the spec's joins."""

    def __init__(self, spec: Spec, logged: Collection[str], joined: Sequence[Collection[str]]) -> None:
        self._spec, self._logged = spec, logged
        self._origins: dict[str, int | None] = dict.fromkeys(logged)
        for join, columns in enumerate(joined):
            self._origins = dict.fromkeys(columns, join) | self._origins
        self._joined, self._first_origins = joined, dict(self._origins)
        self.derived: list[dict[str, str]] = [{} for _ in joined]  # from one table alone
        for name, expression in spec.logs.derive.items():
            used = {self._origins[word] for word in (expression, *mentioned([expression])) if word in self._origins}
            self._origins[name] = origin = used.pop() if len(used) == 1 and not _UNSTEADY.search(expression) else None
            if origin is not None:
                self.derived[origin][name] = expression

    def limited_to(self, joined: Sequence[Collection[str]]) -> "Origins":
        return Origins(self._spec, self._logged, joined)

    def supplied(self, join: int) -> list[str]:
        """List the columns that the spec mentions, and that come from this join."""
        return [name for name in dict.fromkeys(self._spec.mentioned_columns) if self._first_origins.get(name) == join]

    def uses(self) -> list[JoinUse]:
        """Tell for each join what its columns are used for."""
        spec, logs = self._spec, self._spec.logs
        carried = {column for table in self.tables() for column in table.columns}

        def sources(names: Iterable[str | None]) -> set[str]:
            return set(mentioned(each for name in names if name for each in logs.definition(name)))

        features = sources(spec.features.columns)
        suspects = sources(name for name in spec.features.columns if name not in spec.gate.trusted)
        # Labels come after their row, and a caller sends its newest values, so those cannot wait for a served copy.
        fresh = sources([*spec.labels.values(), spec.weight, logs.where, logs.time, logs.id])
        fresh |= sources(name for name in spec.features.columns if name not in carried)
        found = list[JoinUse]()
        for number, join in reversed(list(enumerate(logs.joins))):
            own = {name for name, origin in self._first_origins.items() if origin == number}
            found.insert(0, JoinUse(own & features, own & sources(carried) - fresh, own & suspects))
            fresh |= set(join.keys) if own & fresh else set()
            features |= set(join.keys) if own & features else set()
        return found

    def collisions(self) -> Iterator[str]:
        """Say which columns that the spec uses are in a table that does not supply them."""
        joins, used = self._spec.logs.joins, set(self._spec.mentioned_columns)
        for number, (join, columns) in enumerate(zip(joins, self._joined, strict=True)):
            for name in sorted(used.intersection(columns) - set(join.keys.values())):
                if (origin := self._first_origins[name]) != number:
                    first = "the logs" if origin is None else joins[origin].path
                    yield (
                        f"The column {name} is both in {first} and in {join.path}, and only the first is used. To use "
                        "the other, rename it in its table."
                    )

    def tables(self) -> list[JoinedTable]:
        spec, features = self._spec, self._spec.features
        # A key must mean the same as the input of its name, if there is one.
        not_ids = set(features.columns) - {*features.categorical, *features.keys_only}
        unfit = {*spec.logs.derive, *not_ids, *features.training_only}
        wanted, tables = [name for name in features.columns if name not in features.training_only], list[JoinedTable]()
        for number, join in reversed(list(enumerate(spec.logs.joins))):
            own = (name for name in dict.fromkeys(wanted) if self._origins.get(name) == number)
            if (columns := [name for name in own if name not in spec.serving.sent]) and unfit.isdisjoint(join.keys):
                tables.insert(0, JoinedTable(join=number, keys=list(join.keys), columns=columns))
                wanted += join.keys
        return tables
