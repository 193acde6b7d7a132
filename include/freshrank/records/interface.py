"""What an export tells its callers about itself."""

from datetime import datetime

from freshrank.records.signatures import DEFAULT
from freshrank.spec import Spec
from freshrank.spec.features import REQUEST_TIME
from freshrank.storage.documents import Document, Value

# The file that holds it, and the signature that returns the same text.
INTERFACE, DESCRIBE = "assets.extra/freshrank.json", "describe"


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
