"""The folder of one run, which each stage from planning onward adds to."""

from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Literal

from freshrank.errors import PermanentError
from freshrank.gate import Verdict
from freshrank.lineage import PastRun
from freshrank.plan import Plan
from freshrank.registry import Version
from freshrank.storage import Document
from freshrank.workspace import Workspace

Ending = Literal["promoted", "refused", "archived"]
PROBE = "probe.json"


class Training(Document):
    rows: int
    steps: int
    passes: int
    loss: float
    keys: int
    rows_per_second: float
    input_wait: float  # a share of the time
    gpu_busy: float  # another; NaN without a GPU
    device: str
    workers: int = 1


class Registration(Document):
    version: int
    page: str  # of its run in MLflow's UI, after the `#`


class Retirement(Document):
    """The checkpoint and the export were removed on purpose."""

    at: datetime


class Outcome(Document):
    outcome: Ending
    reason: str


@dataclass(frozen=True)
class Run:
    workspace: Workspace
    name: str

    @cached_property
    def plan(self) -> Plan:
        return Plan.read_if_present(self.shortened_plan_file) or Plan.read(self.plan_file)

    def as_past(self, version: Version) -> PastRun:
        if not self.verdict_file.exists():
            raise PermanentError(
                f"The registry has version {version.number}, but its run is not in {self.workspace.runs}. "
                "Set FRESHRANK_STORAGE to where it was trained, or give the pipeline a new name."
            )
        return PastRun(version, self.plan, Verdict.read(self.verdict_file), self.retirement_file.exists())

    @property
    def folder(self) -> Path:
        return self.workspace.runs / self.name

    @property
    def plan_file(self) -> Path:
        return self.folder / "plan.json"

    @property
    def shortened_plan_file(self) -> Path:
        """What was trained in the plan's place, for lack of time."""
        return self.folder / "shortened-plan.json"

    @property
    def retirement_file(self) -> Path:
        return self.folder / "retirement.json"

    @property
    def checkpoint(self) -> Path:
        return self.folder / "checkpoint"

    @property
    def progress(self) -> Path:
        """Holds the newest checkpoint from between two passes, until training ends."""
        return self.folder / "progress"

    @property
    def training_file(self) -> Path:
        return self.checkpoint / "training.json"

    @property
    def profile(self) -> Path:
        return self.checkpoint / "profile"

    @property
    def export(self) -> Path:
        return self.folder / "export"

    @property
    def evaluation_file(self) -> Path:
        return self.folder / "evaluation.json"

    @property
    def probe_file(self) -> Path:
        return self.folder / PROBE

    @property
    def verdict_file(self) -> Path:
        return self.folder / "verdict.json"

    @property
    def registration_file(self) -> Path:
        return self.folder / "registration.json"

    @property
    def outcome_file(self) -> Path:
        return self.folder / "outcome.json"
