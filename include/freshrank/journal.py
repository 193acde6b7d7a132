"""One entry for each attempt at a stage. It carries the stage's result to Airflow, and feeds progress and `status`."""

import uuid
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

from freshrank.errors import FreshrankError
from freshrank.periods import Period
from freshrank.storage import Document, Value
from freshrank.workspace import Workspace

STAGES = ("wait", "extract", "check", "plan", "train", "evaluate", "gate", "register", "deploy")


class Failure(Value):
    message: str
    exit_code: int
    retryable: bool


class Attempt(Document):
    id: str
    day: Period
    stage: str
    started: datetime
    source: str | None = None  # what the stage before published
    owner: str | None = None  # the Airflow run
    seconds: float | None = None  # None until it ends
    peak_bytes: int | None = None  # of memory, where the stage had a process of its own
    published: str | None = None
    failure: Failure | None = None

    @classmethod
    def begin(
        cls, workspace: Workspace, day: Period, stage: str, source: str | None = None, owner: str | None = None
    ) -> Self:
        """Ends the owner's earlier attempt if nothing else did, which tells its orphaned process to stop."""
        for earlier in attempts(workspace, day) if owner else ():
            if (earlier.owner, earlier.stage, earlier.seconds) == (owner, stage, None):
                earlier.fail(workspace, FreshrankError(f"The {stage} task was killed or lost, and was tried again."))
        now = datetime.now(UTC)
        name = f"{now:%Y%m%dT%H%M%S%f}-{stage}-{uuid.uuid4().hex[:6]}"
        return cls(id=name, day=day, stage=stage, started=now, source=source, owner=owner)._store(workspace)

    def path(self, workspace: Workspace) -> Path:
        return workspace.journal / self.day / f"{self.id}.json"

    def has_failed(self, workspace: Workspace) -> bool:
        """As the journal has it now."""
        return self.read(self.path(workspace)).failure is not None

    def succeed(self, workspace: Workspace, published: str | None, peak_bytes: int | None = None) -> Self:
        return self._end(workspace, published=published, peak_bytes=peak_bytes)

    def fail(self, workspace: Workspace, error: FreshrankError) -> Self:
        failure = Failure(message=str(error), exit_code=error.exit_code, retryable=error.retryable)
        return self._end(workspace, failure=failure)

    def _end(self, workspace: Workspace, **result: object) -> Self:
        seconds = round((datetime.now(UTC) - self.started).total_seconds(), 2)
        with workspace.lock("journal"):
            if self.has_failed(workspace):
                return self.read(self.path(workspace))
            return self.model_copy(update={"seconds": seconds, **result})._store(workspace)

    def _store(self, workspace: Workspace) -> Self:
        self.write(self.path(workspace))
        return self


def attempts(workspace: Workspace, day: Period | None = None) -> list[Attempt]:
    """Oldest first."""
    paths = workspace.journal.glob(f"{day or '*'}/[0-9]*.json")
    return [Attempt.read(path) for path in sorted(paths, key=lambda path: path.name)]
