"""The record of one attempt at a stage."""

from datetime import datetime
from typing import Self

from freshrank.errors import FreshrankError, InputError, PermanentError, RefusedError
from freshrank.periods import Period
from freshrank.state.workspace import Workspace
from freshrank.storage.documents import Document, Value


class Failure(Value):
    message: str
    exit_code: int
    retryable: bool

    @classmethod
    def of(cls, error: FreshrankError) -> Self:
        return cls(message=str(error), exit_code=error.exit_code, retryable=error.retryable)

    @property
    def error(self) -> FreshrankError:
        lasting = InputError if self.exit_code == InputError.exit_code else PermanentError
        return (FreshrankError if self.retryable else RefusedError if self.is_refusal else lasting)(self.message)

    @property
    def is_refusal(self) -> bool:
        return self.exit_code == RefusedError.exit_code


class Attempt(Document):
    """It carries the stage's result to Airflow, and feeds the progress display and `status`."""

    KIND = "attempt"

    id: str  # begins with the time, so ids sort in time order
    day: Period
    stage: str
    started: datetime
    source: str | None = None  # the name of the stage's first input
    owner: str | None = None  # the Airflow run
    seconds: float | None = None  # None until the attempt ends
    peak_bytes: int | None = None  # of memory, where the stage had a process of its own
    published: str | None = None
    failure: Failure | None = None

    @property
    def key(self) -> str:
        return f"{self.day}/{self.id}"


def attempts(workspace: Workspace, day: Period) -> list[Attempt]:
    """Return the attempts at one day, oldest first."""
    return list(workspace.documents.all(Attempt, f"{day}/").values())
