"""The documents and blobs of one run, and the table of versions that the runs have made."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, fields
from datetime import datetime
from functools import cached_property
from typing import Any, Literal, TypeVar

import sqlalchemy as sa

from freshrank.errors import PermanentError
from freshrank.evaluation.gate import Verdict
from freshrank.lifecycle.plan import Plan
from freshrank.lifecycle.versions import Lineage, PastRun, TakenOff, Version, day_of_run
from freshrank.links import mlflow_link, report_link
from freshrank.periods import Period
from freshrank.settings import Settings
from freshrank.state.blobs import Blob
from freshrank.state.tables import versions
from freshrank.state.workspace import Workspace
from freshrank.storage.documents import Document

_FIELDS = [field.name for field in fields(Version)]
_NEWEST_FIRST = versions.c.day.desc(), versions.c.number.desc()
RunOutcome = Literal["promoted", "held", "refused", TakenOff, "archived"]
PROFILE = "profile"
D = TypeVar("D", bound=Document)


class Epochs(Document):
    """How many times the run learns its rows. It is stored before training, so that a retry does the same."""

    KIND = "epochs"

    count: int
    held_back_losses: list[float] = []  # after each epoch of the epoch search, if there was one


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

    outcome: RunOutcome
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
        links = {"MLflow": mlflow_link(settings, registration.page), "report": report_link(settings, registration.page)}
        return {name: link for name, link in links.items() if link}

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


@dataclass(frozen=True)
class Versions:
    """The pipeline's versions and their outcomes. This table is the truth, and MLflow's tags mirror it."""

    workspace: Workspace

    def get(self, number: int) -> Version | None:
        return next(iter(self._find(versions.c.number == number)), None)

    def of_run(self, run: str) -> Version | None:
        return next(iter(self._find(versions.c.run == run)), None)

    def around(self, day: Period) -> list[Version]:
        """Return all that the lifecycle's rules need for a run of `day`, however many versions there are.

        That is the baseline, every version from its day up to `day`, and the newest promoted one.
        """
        promoted = versions.c.outcome == "promoted"
        baseline = self._find(promoted, versions.c.day < day, versions.c.has_plan, order=_NEWEST_FIRST, limit=1)
        since = self._find(versions.c.day <= day, versions.c.day >= (baseline[0].day if baseline else ""))
        newest = self._find(promoted, order=_NEWEST_FIRST, limit=1)
        return sorted({*since, *newest}, key=lambda version: version.number)

    def once_live(self, since: Period) -> list[Version]:
        """Return the versions of this day or later that have been live."""
        return [version for version in self._find(versions.c.day >= since) if version.last_release is not None]

    def last_live(self, limit: int) -> list[Version]:
        """Return the versions that have been live and were not rolled back, from the live one backwards."""
        standing = versions.c.last_release.is_not(None), versions.c.outcome != "rolled_back"
        return self._find(*standing, order=[versions.c.last_release.desc()], limit=limit)

    def held(self) -> Version | None:
        return next(iter(self._find(versions.c.outcome == "held")), None)

    def has_served(self, day: Period) -> bool:
        """Tell whether a version of this day or a later one is live or held."""
        return bool(self._find(versions.c.outcome.in_(["promoted", "held"]), versions.c.day >= day, limit=1))

    def rolled_back(self) -> list[Version]:
        return self._find(versions.c.outcome == "rolled_back")

    def with_stored_model(self) -> list[Version]:
        return self._find(versions.c.model == "stored")

    def unmirrored(self) -> list[Version]:
        """Return the versions whose outcome MLflow has not been told."""
        return self._find(versions.c.mirrored == sa.false())

    def add(self, version: Version) -> None:
        """Record a version whose tags MLflow has already. One that is known keeps its outcome."""
        with self.workspace.transaction():
            if (known := self.get(version.number)) is None:
                self.workspace.database.insert(versions, asdict(version) | {"mirrored": True})
            elif known.run != version.run:
                raise PermanentError(
                    f"The registry gave {version.run} the number {version.number}, which {known.run} has had. Set "
                    "FRESHRANK_MLFLOW_URI to the registry that this pipeline has been using, or give it a new name."
                )
            elif version.has_plan:
                self._update(version, has_plan=True)

    def record_outcome(self, version: Version) -> None:
        outcome = {"outcome": version.outcome, "reason": version.reason, "last_release": version.last_release}
        self._update(version, mirrored=False, **outcome)

    def mark_mirrored(self, version: Version) -> None:
        self._update(version, mirrored=True)

    def mark_model_removed(self, version: Version) -> None:
        self._update(version, model="removed")

    def pin_released(self) -> None:
        """Exempt from retention the models of all versions that a rollback could go to now."""
        standing = versions.c.last_release.is_not(None), versions.c.outcome != "rolled_back"
        self.workspace.database.update(versions, *standing, model="pinned")

    def _update(self, version: Version, **values: object) -> None:
        self.workspace.database.update(versions, versions.c.number == version.number, **values)

    def _find(
        self, *conditions: sa.ColumnElement[bool], order: Sequence[Any] = (), limit: int | None = None
    ) -> list[Version]:
        database = self.workspace.database
        query = database.select(versions, *_FIELDS).where(*conditions).order_by(*order).limit(limit)
        matches = [Version(*row) for row in database.rows(query)]
        return matches if order else sorted(matches, key=lambda version: version.number)
