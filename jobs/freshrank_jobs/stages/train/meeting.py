"""How the workers of one attempt find each other: a folder in storage. A held lock shows that a host is still there."""

import shutil
import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from filelock import FileLock, Timeout

from freshrank.errors import FreshrankError, InputError, PermanentError
from freshrank.runs import Run
from freshrank.settings import Settings
from freshrank.storage import Document
from freshrank.workspace import Workspace

POLL_SECONDS = 0.1


class Call(Document):
    pipeline: str
    run: str
    hosts: int
    workers: int  # on each


class Address(Document):
    address: str


class Complaint(Document):
    message: str
    exit_code: int
    retryable: bool

    def error(self) -> FreshrankError:
        lasting = InputError if self.exit_code == InputError.exit_code else PermanentError
        return (FreshrankError if self.retryable else lasting)(self.message)


@dataclass(frozen=True)
class Meeting:
    """Host 0 is the train task's. Host H has the ranks from H times `workers`."""

    folder: Path

    @classmethod
    @contextmanager
    def called(cls, run: Run, settings: Settings) -> Iterator["Meeting"]:
        # Named as an attempt, so that housekeeping removes what a kill leaves.
        meeting = cls(run.workspace.meetings / f".attempt-{uuid.uuid4().hex[:12]}")
        call = Call(
            pipeline=run.workspace.root.name, run=run.name, hosts=settings.train_hosts, workers=settings.train_workers
        )
        try:
            with meeting.seat(0):
                call.write(meeting.folder / "call.json")
                yield meeting
        finally:
            shutil.rmtree(meeting.folder, ignore_errors=True)

    @classmethod
    def under_way(cls, settings: Settings) -> list["Meeting"]:
        found = (cls(path.parent) for path in sorted(settings.storage.glob("*/meetings/.attempt-*/call.json")))
        return [meeting for meeting in found if meeting.is_attended(0)]

    @cached_property
    def call(self) -> Call:
        return Call.read(self.folder / "call.json")

    def run(self, settings: Settings) -> Run:
        return Run(Workspace.of(settings, self.call.pipeline), self.call.run)

    @contextmanager
    def seat(self, host: int) -> Iterator[None]:
        """Raises FileExistsError if another has had it."""
        try:
            lock = FileLock(self.folder / f"host-{host}.lock").acquire(blocking=False)
        except Timeout:
            raise FileExistsError(host) from None
        with lock:
            (self.folder / f"host-{host}.taken").touch(exist_ok=False)
            yield

    def was_taken(self, host: int) -> bool:
        return (self.folder / f"host-{host}.taken").exists()

    def is_attended(self, host: int) -> bool:
        if not self.was_taken(host):
            return False
        try:
            with FileLock(self.folder / f"host-{host}.lock", blocking=False):
                return False
        except Timeout:
            return True

    def introduce(self, rank: int, host: str) -> list[str]:
        """Picks a free port, and waits for everyone's address."""
        with socket.create_server((host, 0)) as free:
            Address(address=f"{host}:{free.getsockname()[1]}").write(self.folder / f"worker-{rank}.json")
            files = [self.folder / f"worker-{other}.json" for other in range(self.call.hosts * self.call.workers)]
            while not all(file.exists() for file in files):
                time.sleep(POLL_SECONDS)
        return [Address.read(file).address for file in files]

    def complain(self, rank: int, error: FreshrankError) -> None:
        complaint = Complaint(message=str(error), exit_code=error.exit_code, retryable=error.retryable)
        complaint.write(self.folder / f"complaint-{rank}.json")

    def complaint(self) -> FreshrankError | None:
        return next((Complaint.read(path).error() for path in sorted(self.folder.glob("complaint-*.json"))), None)
