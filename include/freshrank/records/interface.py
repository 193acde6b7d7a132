"""What a caller sends to each signature of an export, what the export looks up itself, and how it describes both."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import NamedTuple

from freshrank.features.base import Feature
from freshrank.features.kinds import KeyColumn
from freshrank.logs.values import require_columns
from freshrank.records.schema import Schema, input_names
from freshrank.spec import Spec
from freshrank.spec.common import mentioned
from freshrank.spec.features import REQUEST_TIME
from freshrank.spec.sql import is_steady
from freshrank.storage.documents import Document, Value

DEFAULT, RANK, OVERRIDING = "serving_default", "rank", "rank_overriding"
# The rows of one request, and the items of all their lists once each row has those that it shares or looks up.
MOST_CANDIDATES, MOST_LIST_ITEMS = 10_000, 5_000_000
# The file that holds it, and the signature that returns the same text.
INTERFACE, DESCRIBE = "assets.extra/freshrank.json", "describe"


class JoinedTable(Value):
    """The part of a joined table that an export carries. All names are those that the spec's features use."""

    join: int  # its index in `logs.joins`
    keys: list[str]
    columns: list[str]  # features, and keys of later tables


@dataclass(frozen=True)
class Signatures:
    schema: Schema
    tables: Sequence[JoinedTable] = ()
    sent: Collection[str] = ()  # what the spec's `serving.sent` has

    @cached_property
    def features(self) -> dict[str, Feature]:
        """Map everything that can be sent to the feature that says how."""
        keys = {key: KeyColumn(key) for table in self.tables for key in table.keys if key not in self.schema.logged}
        return self.schema.logged | keys | {feature.name: feature for feature in self.schema.from_history}

    @cached_property
    def names(self) -> dict[str, str]:
        """Map each of `features` to the name of its input."""
        others = [column for column in self.features if column not in self.schema.inputs]
        return self.schema.inputs | input_names(others, taken=self.schema.inputs.values())

    @cached_property
    def columns(self) -> dict[str, list[str]]:
        """List what each signature takes."""
        looked_up = [feature.name for feature in self.schema.from_history]
        default = [*self.schema.served_inputs, *(name for name in looked_up if name in self.sent)]
        joined = [column for table in self.tables for column in table.columns]
        keys = [key for table in self.tables for key in table.keys]
        rank = [column for column in dict.fromkeys([*default, *keys]) if column not in joined]
        optional = [*joined, *(feature.name for feature in self.schema.sequences if feature.name not in default)]
        return {DEFAULT: default, RANK: rank} | ({OVERRIDING: [*rank, *optional]} if optional else {})

    def inputs(self, signature: str) -> dict[str, str]:
        return {column: self.names[column] for column in self.columns[signature]}


class Canary(Value):
    """Which users callers send to this version while it is the challenger."""

    user: str | None = None  # the column whose value is hashed
    share: float = 0

    @classmethod
    def of(cls, spec: Spec) -> "Canary":
        return cls(user=spec.group, share=spec.release.canary_share)


class LoggedTypes(Document):
    """What a caller must know of the logs to give a value the text that it has there."""

    KIND = "logged_types"

    types: dict[str, str] = {}  # as `type_name` names them
    timezone: str = "UTC"
    time_column: str | None = None  # the one that can stand for `request_time` as it is

    @classmethod
    def of(cls, spec: Spec, types: dict[str, str]) -> "LoggedTypes":
        logs = spec.logs
        time_column = logs.time if spec.features.time and not logs.time_format else None
        return cls(types=types, timezone=logs.timezone, time_column=time_column)


class Interface(Document):
    """Tells callers which input takes each column, how lists are joined, and what the outputs are."""

    inputs: dict[str, str]
    separators: dict[str, str]
    outputs: list[str]
    signatures: dict[str, dict[str, str]] = {}  # the inputs of the others
    features_as_of: datetime | None = None  # the cutoff of the snapshot
    vectors: dict[str, int] = {}  # the length of each
    canary: Canary = Canary()
    logged: LoggedTypes = LoggedTypes()
    time_input: str | None = REQUEST_TIME  # None without time features
    most_candidates: int | None = None

    @property
    def by_signature(self) -> dict[str, dict[str, str]]:
        return {DEFAULT: self.inputs} | self.signatures


class JoinUse(NamedTuple):
    """The columns that one table supplies, and some of their roles."""

    columns: Sequence[str]
    features: Collection[str] = ()  # those that features rest on
    served: Collection[str] = ()  # those that only the export looks up, so that rows get them from the served copy
    suspects: Collection[str] = ()  # those of features that are not trusted


class Origins:
    """Tells which joined table each column comes from, and so which features an export can look up by their keys.

    `joined` has the columns of each of the spec's joins. An origin is a join's number, or None for the logs.
    """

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
