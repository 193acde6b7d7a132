"""The documents and blobs of one run, which each stage from planning onward adds to."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Literal, TypeVar

from freshrank.evaluation.gate import Verdict
from freshrank.lifecycle.lineage import Lineage, PastRun
from freshrank.lifecycle.plan import Plan
from freshrank.lifecycle.versions import Version, day_of_run
from freshrank.links import mlflow_link, report_link
from freshrank.periods import Period
from freshrank.settings import Settings
from freshrank.state.blobs import Blob
from freshrank.state.versions import Versions
from freshrank.state.workspace import Workspace
from freshrank.storage.documents import Document

Ending = Literal["promoted", "held", "refused", "archived"]
PROFILE = "profile"

D = TypeVar("D", bound=Document)


class Epochs(Document):
    """How many times the run learns its rows. It is stored before training, so that a retry does the same."""

    KIND = "epochs"

    count: int
    held_back_losses: list[float] = []  # after each epoch of the trial, if there was one


class Training(Document):
    KIND = "training"

    rows: int
    steps: int
    passes: int
    loss: float
    keys: int
    rows_per_second: float
    input_wait: float  # the share of the time in which no batch was ready
    gpu_busy: float  # the share of the time in which the GPU was busy; NaN without a GPU
    device: str
    workers: int = 1
    batch_size: int | None = None  # of all workers together; where it is missing, it was the plan's
    epochs: int = 1  # `rows` counts each row once, and `rows_per_second` every time
    loss_curve: list[tuple[int, float]] = []  # a step, and the mean loss since the point before
    offsets: dict[str, float] = {}  # added to a label's log odds afterwards, to calibrate it


class Registration(Document):
    KIND = "registration"

    version: int
    page: str  # the address of the run in MLflow's UI, after the `#`


class Retirement(Document):
    """No run can go on from this run's checkpoint, because retention removed it or it was found damaged."""

    KIND = "retirement"

    at: datetime
    damaged: bool = False


class Blameless(Document):
    """This run's version was rolled back for a reason that has nothing to do with the days that it learnt."""

    KIND = "blameless"


class Outcome(Document):
    KIND = "outcome"

    outcome: Ending
    reason: str


@dataclass(frozen=True)
class Run:
    """A run has at most one document of each kind, under its own name."""

    workspace: Workspace
    name: str

    def get(self, kind: type[D]) -> D | None:
        return self.workspace.documents.get(kind, self.name)

    def require(self, kind: type[D]) -> D:
        return self.workspace.documents.require(kind, self.name)

    def has(self, kind: type[Document]) -> bool:
        return self.workspace.documents.has(kind, self.name)

    def put(self, document: Document) -> None:
        self.workspace.documents.put(self.name, document)

    @cached_property
    def plan(self) -> Plan:
        """The plan that was trained: the shortened one, if time was short."""
        return self._plan(None)

    @cached_property
    def brief_plan(self) -> Plan:
        """The same plan with the coverage of its own day only, which is quicker to read in an old pipeline."""
        return self._plan(day_of_run(self.name))

    def has_learnt(self, day: Period) -> bool:
        """Tell whether this run's model, or an ancestor of it, has learnt any of the day."""
        return day in self._plan(day).coverage.learnt

    @property
    def is_shortened(self) -> bool:
        return self.workspace.documents.has(Plan, self._shortened_name)

    def set_shortened_plan(self, plan: Plan | None) -> None:
        if plan:
            self.workspace.documents.put(self._shortened_name, plan)
        else:
            self.workspace.documents.delete(Plan, self._shortened_name)

    def as_past(self, version: Version) -> PastRun:
        retirement = self.get(Retirement)
        lost = None if retirement is None else "is damaged" if retirement.damaged else "is past its retention"
        if version.outcome == "promoted" and not (lost or self.checkpoint.exists()):
            lost = "is missing"
        return PastRun(version, self.plan, self.require(Verdict), lost)

    def links(self, settings: Settings) -> dict[str, str]:
        """Return the addresses of the run and of its report in MLflow's UI, if it is registered."""
        if not (registration := self.get(Registration)):
            return {}
        found = {"MLflow": mlflow_link(settings, registration.page), "report": report_link(settings, registration.page)}
        return {name: link for name, link in found.items() if link}

    @property
    def checkpoint(self) -> Blob:
        return self.workspace.blobs[f"runs/{self.name}/checkpoint"]

    @property
    def export(self) -> Blob:
        return self.workspace.blobs[f"runs/{self.name}/export"]

    def partial_checkpoint(self, shards: int) -> Blob:
        """Return the checkpoint from the middle of training, when so many shards had been learnt."""
        return self.workspace.blobs[f"runs/{self.name}/progress/{shards:09}"]

    def partial_checkpoints(self) -> list[Blob]:
        """Return those that exist, oldest first."""
        return list(self.workspace.blobs.find(f"runs/{self.name}/progress/*"))

    @property
    def _shortened_name(self) -> str:
        return f"{self.name}/shortened"

    def _plan(self, only: Period | None) -> Plan:
        documents = self.workspace.documents
        return documents.get(Plan, self._shortened_name, only) or documents.require(Plan, self.name, only)


def lineage_before(workspace: Workspace, day: Period) -> Lineage:
    return lineage_among(workspace, day, Versions(workspace).around(day))


def lineage_among(workspace: Workspace, day: Period, versions: Iterable[Version]) -> Lineage:
    counted = counted_in_lineage(workspace, versions)
    return Lineage.before(day, counted, lambda version: Run(workspace, version.run).as_past(version))


def counted_in_lineage(workspace: Workspace, versions: Iterable[Version]) -> list[Version]:
    return [v for v in versions if v.outcome != "rolled_back" or not Run(workspace, v.run).has(Blameless)]
