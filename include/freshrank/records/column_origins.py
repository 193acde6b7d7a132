"""Tells which joined table each column comes from, and so which features an export can look up by their keys."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from freshrank.logs.values import require_columns
from freshrank.records.interface import JoinedTable
from freshrank.spec import Spec
from freshrank.spec.names import mentioned
from freshrank.spec.sql import is_steady


class JoinUse(NamedTuple):
    """The columns that one table supplies, and some of their roles."""

    columns: Sequence[str]
    features: Collection[str] = ()  # those that features rest on
    served: Collection[str] = ()  # those that only the export looks up, so that rows get them from the served copy
    suspects: Collection[str] = ()  # those of features that are not trusted


class Origins:
    """`joined` has the columns of each of the spec's joins. An origin is a join's number, or None for the logs."""

    def __init__(self, spec: Spec, logged: Collection[str], joined: Sequence[Collection[str]]) -> None:
        self._spec, self.logged, self._joined = spec, logged, joined
        self._stored: dict[str, int | None] = dict.fromkeys(logged)
        for number, (join, columns) in enumerate(zip(spec.logs.joins, joined, strict=True)):
            require_columns(self._stored, join.keys, f"the rows that {join.path} is joined to")
            self._stored = dict.fromkeys(columns, number) | self._stored
        self._origins = dict(self._stored)
        self.derived: list[dict[str, str]] = [{} for _ in joined]  # from one table alone
        for name, expression in spec.logs.derive.items():
            used = {self._origins[word] for word in mentioned([expression]) if word in self._origins}
            is_fixed = len(used) == 1 and (expression in self._origins or is_steady(expression))
            self._origins[name] = origin = used.pop() if is_fixed else None
            if origin is not None:
                self.derived[origin][name] = expression

    @cached_property
    def uses(self) -> list[JoinUse]:
        spec, logs = self._spec, self._spec.logs
        exported = {column for table in self.tables() for column in table.columns}

        def sources(names: Iterable[str | None]) -> set[str]:
            return set(mentioned(text for name in names if name for text in logs.definition(name)))

        features = sources(spec.features.columns)
        suspects = sources(name for name in spec.features.columns if name not in spec.gate.trusted)
        # Labels come after their row, and a caller sends its newest values, so those cannot wait for a served copy.
        fresh = sources([*spec.labels.values(), spec.weight, logs.where, logs.time, logs.id])
        fresh |= sources(name for name in spec.features.columns if name not in exported)
        uses = list[JoinUse]()
        for number, join in reversed(list(enumerate(logs.joins))):
            names = {name for name in spec.mentioned_columns if self._stored.get(name) == number}
            served = names & sources(exported) - fresh
            uses.insert(0, JoinUse(sorted(names), names & features, served, names & suspects))
            fresh |= set(join.keys) if names & fresh else set()
            features |= set(join.keys) if names & features else set()
        return uses

    def collisions(self) -> Iterator[str]:
        """Say which columns that the spec uses are in a table that does not supply them."""
        joins, used = self._spec.logs.joins, set(self._spec.mentioned_columns)
        for number, (join, columns) in enumerate(zip(joins, self._joined, strict=True)):
            for name in sorted(used.intersection(columns) - set(join.keys.values())):
                if (origin := self._stored[name]) != number:
                    first = "the logs" if origin is None else joins[origin].path
                    yield (
                        f"The column {name} is both in {first} and in {join.path}, and only the first is used. To use "
                        "the other, rename it in its table."
                    )

    def tables(self) -> list[JoinedTable]:
        """List the parts of the joined tables that an export carries."""
        spec, features = self._spec, self._spec.features
        # A key must mean the same as the input of its name, if there is one.
        not_ids = set(features.columns) - {*features.categorical, *features.keys_only}
        unfit = {*spec.logs.derive, *not_ids, *features.training_only}
        wanted, tables = [name for name in features.columns if name not in features.training_only], list[JoinedTable]()
        for number, join in reversed(list(enumerate(spec.logs.joins))):
            names = (name for name in dict.fromkeys(wanted) if self._origins.get(name) == number)
            if (columns := [name for name in names if name not in spec.serving.sent]) and unfit.isdisjoint(join.keys):
                tables.insert(0, JoinedTable(join=number, keys=list(join.keys), columns=columns))
                wanted += join.keys
        return tables
