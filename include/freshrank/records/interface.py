"""What a caller sends to each signature of an export, and what the export tells its callers about itself."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

from freshrank.features.base import Feature
from freshrank.features.remembered import KeyColumn
from freshrank.records.schema import Schema, input_names
from freshrank.spec import Spec
from freshrank.spec.features import REQUEST_TIME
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
