"""Records each attempt at a stage and each run's outcome, and keeps the run history in step with them."""

import uuid
from dataclasses import dataclass
from datetime import UTC, datetime

from freshrank.errors import FreshrankError, OutOfMemoryError
from freshrank.lifecycle.versions import day_of_run
from freshrank.periods import Period
from freshrank.state.attempts import Attempt, Failure, attempts
from freshrank.state.history import update_history
from freshrank.state.runs import Outcome, Run
from freshrank.state.workspace import Workspace


@dataclass(frozen=True)
class Journal:
    workspace: Workspace

    def begin(self, day: Period, stage: str, source: str | None = None, owner: str | None = None) -> Attempt:
        """Start an attempt. The owner's unfinished attempt at the stage fails, which tells its process to stop."""
        with self.workspace.transaction():
            for earlier in attempts(self.workspace, day) if owner else ():
                if (earlier.owner, earlier.stage, earlier.seconds) == (owner, stage, None):
                    self.fail(earlier, FreshrankError(f"The {stage} task was killed or lost, and was tried again."))
            now = datetime.now(UTC)
            name = f"{now:%Y%m%dT%H%M%S%f}-{stage}-{uuid.uuid4().hex[:6]}"
            return self.store(Attempt(id=name, day=day, stage=stage, started=now, source=source, owner=owner))

    def reread(self, attempt: Attempt) -> Attempt:
        return self.workspace.documents.require(Attempt, attempt.key)

    def succeed(self, attempt: Attempt, published: str | None, peak_bytes: int | None = None) -> Attempt:
        return self._end(attempt, published=published, peak_bytes=peak_bytes)

    def fail(self, attempt: Attempt, error: FreshrankError) -> Attempt:
        with self.workspace.transaction():
            ended = self._end(attempt, failure=Failure.of(error))
            if isinstance(error, OutOfMemoryError):  # The stage itself saw only that a worker or Spark had gone.
                return self.store(ended.model_copy(update={"failure": Failure.of(error)}))
            return ended

    def store(self, attempt: Attempt) -> Attempt:
        with self.workspace.transaction():
            self.workspace.documents.put(attempt.key, attempt)
            update_history(self.workspace, attempt.day)
        return attempt

    def record_outcome(self, run: Run, outcome: Outcome) -> None:
        with self.workspace.transaction():
            run.put(outcome)
            update_history(self.workspace, day_of_run(run.name))

    def _end(self, attempt: Attempt, **result: object) -> Attempt:
        """An attempt that has been given up as failed stays failed."""
        seconds = round((datetime.now(UTC) - attempt.started).total_seconds(), 2)
        with self.workspace.transaction():
            stored = self.reread(attempt)
            return stored if stored.failure else self.store(attempt.model_copy(update={"seconds": seconds, **result}))
