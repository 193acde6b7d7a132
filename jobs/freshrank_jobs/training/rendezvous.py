"""Where the workers of one training attempt post their ports and errors. A host holds a lease while it takes part."""

import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from freshrank.errors import FreshrankError
from freshrank.settings import Settings
from freshrank.state.attempts import Failure
from freshrank.state.leases import LeaseBusyError
from freshrank.state.runs import Run
from freshrank.state.workspace import Workspace
from freshrank.storage.documents import Document

POLL_SECONDS = 0.1
WorkerStage = Literal["train", "evaluate"]


class TrainingRequest(Document):
    KIND = "training_request"

    run: str
    hosts: int
    workers: int  # on each host
    lease_token: str  # of the stage's lease, which every worker's writes depend on
    stage: WorkerStage = "train"
    has_engine: bool = False  # then its hosts are started for it, and `freshrank worker` keeps out


class Message(Document):
    """What a host or a worker tells the others."""

    KIND = "rendezvous_message"

    address: str | None = None
    failure: Failure | None = None


@dataclass(frozen=True)
class Rendezvous:
    """Host 0 is the task's own. Host H has the ranks that start at H times `workers`."""

    workspace: Workspace
    id: str

    @classmethod
    @contextmanager
    def open(
        cls, stage: WorkerStage, run: Run, settings: Settings, lease_token: str, name: str | None
    ) -> Iterator["Rendezvous"]:
        """Post a request for workers, as host 0, and withdraw it when the block ends. An engine gives the `name`."""
        rendezvous = cls(run.workspace, name or uuid.uuid4().hex[:12])
        for earlier in run.workspace.documents.names(TrainingRequest):
            if not (killed := cls(run.workspace, earlier)).is_present(0):
                killed._close()
        request = TrainingRequest(
            run=run.name,
            hosts=settings.train_hosts,
            workers=settings.train_workers,
            lease_token=lease_token,
            stage=stage,
            has_engine=name is not None,
        )
        try:
            with rendezvous.joined_as(0):
                run.workspace.documents.put(rendezvous.id, request)
                yield rendezvous
        finally:
            rendezvous._close()

    @property
    def is_open(self) -> bool:
        return self.workspace.documents.has(TrainingRequest, self.id) and self.is_present(0)

    @cached_property
    def request(self) -> TrainingRequest:
        return self.workspace.documents.require(TrainingRequest, self.id)

    @contextmanager
    def joined_as(self, host: int) -> Iterator[None]:
        """Take part as this host. Raise LeaseBusyError if another machine does or did."""
        with self.workspace.lease(f"rendezvous/{self.id}/{host}", wait=False):
            if self.has_joined(host):
                raise LeaseBusyError(f"Another machine has been host {host}.")
            self._post(f"host/{host}", Message())
            yield

    def has_joined(self, host: int) -> bool:
        return self.workspace.documents.has(Message, f"{self.id}/host/{host}")

    def is_present(self, host: int) -> bool:
        return self.workspace.is_leased(f"rendezvous/{self.id}/{host}")

    def exchange_addresses(self, rank: int, host: str, port: int) -> list[tuple[str, int]]:
        """Post this worker's address, and wait for everyone's."""
        self._post(f"address/{rank:06}", Message(address=f"{host}:{port}"))
        while len(posted := self._read("address/")) < self.request.hosts * self.request.workers:
            time.sleep(POLL_SECONDS)
        return [(name, int(number)) for name, number in (str(message.address).split(":") for message in posted)]

    def report_failure(self, rank: int, error: FreshrankError) -> None:
        self._post(f"failure/{rank:06}", Message(failure=Failure.of(error)))

    def failure(self) -> FreshrankError | None:
        """Return the error of the first worker that has reported one."""
        return next((message.failure.error for message in self._read("failure/") if message.failure), None)

    def _post(self, name: str, message: Message) -> None:
        self.workspace.documents.put(f"{self.id}/{name}", message)

    def _read(self, prefix: str) -> list[Message]:
        return list(self.workspace.documents.all(Message, f"{self.id}/{prefix}").values())

    def _close(self) -> None:
        with self.workspace.transaction():
            self.workspace.documents.delete(TrainingRequest, self.id)
            self.workspace.documents.delete_all(Message, f"{self.id}/")
