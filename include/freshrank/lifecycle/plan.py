"""A plan says what a run will learn, from which start, and what it is judged on. It is stored before training."""

from datetime import datetime
from itertools import accumulate
from typing import Literal

from freshrank.evaluation.results import OLD_ROLES
from freshrank.lifecycle.coverage import Coverage, Origin
from freshrank.logs.input_files import extraction_settings
from freshrank.periods import Period
from freshrank.records.manifest import Slice
from freshrank.records.schema import Schema
from freshrank.spec import Spec
from freshrank.spec.features import shown_name
from freshrank.storage.documents import Document, Json, Value, digest, renamed

Fault = Literal["corrected", "excluded"]
DAYS_NAMED = 5


class Baseline(Value):
    version: int
    run: str


class Plan(Document):
    KIND = "plan"
    BY_PERIOD = ("coverage.learnt", "coverage.skipped", "coverage.left_out", "coverage.complete", "coverage.origins")

    format: int = 2
    spec: Spec
    network_code: str | None  # a digest of a custom network's module
    day: Period
    baseline: Baseline | None
    best_baseline: Baseline | None  # an older champion that none since has clearly beaten
    cold_start: str | None  # why the run starts from no checkpoint; None when it has a parent
    unlearnt: dict[Period, Fault] = {}  # the days that the baseline should not have learnt as it did
    ancestor: Baseline | None = None  # the baseline's newest ancestor from before those days, if that is the parent
    new_features: list[str] = []  # those that the parent lacks, or means something else by
    last_cold_start: Period
    train: list[Slice]
    holdout: list[Slice]
    baseline_holdout: list[Slice] = []  # the same slices with the baseline's features, where those differ
    no_baseline_holdout: str = ""  # why they could not be extracted
    coverage: Coverage  # once `train` is learnt
    batch_size: int
    rows_read: int  # in the periods that `train` and `holdout` draw on, and those of no period
    rows_rejected: dict[str, int]
    rows_filtered: int = 0
    rows_duplicated: int = 0
    rows_left_out: int = 0  # to fit the window
    table_versions: dict[str, str] = {}  # as in the dataset
    notes: list[str] = []  # likewise
    snapshot: str | None = None  # likewise
    snapshot_cutoff: datetime | None = None  # likewise
    joined_tables: str | None = None  # likewise

    @classmethod
    def upgrade(cls, content: Json) -> Json:
        return renamed(content, OLD_ROLES)

    def shortened(self, most_rows: float) -> "Plan | None":
        """Return the plan with only the newest slices that fit.

        Return None if all of them fit, and also if none does, because a lost window is no reason to lose data.
        """
        totals = accumulate(part.rows for part in reversed(self.train))
        cut = sum(total > most_rows for total in totals)
        if cut in (0, len(self.train)):
            return None
        dropped = self.train[:cut]
        changes = {"train": self.train[cut:], "coverage": self.coverage.leaving_out(dropped)}
        return self.model_copy(update=changes | {"rows_left_out": sum(part.rows for part in dropped)})

    @property
    def columns(self) -> Schema:
        return Schema.of(self.spec)

    @property
    def parent(self) -> Baseline | None:
        return None if self.cold_start else self.ancestor or self.baseline

    @property
    def learnt_from(self) -> dict[Period, Origin]:
        """The origin of each learnt day. In a plan that was stored without origins, its revisions stand in."""
        settings, coverage = extraction_settings(self.spec), self.coverage
        revisions = coverage.complete | {part.day: part.revision for part in (*self.train, *self.holdout)}
        return {day: (settings, own) for day, own in revisions.items() if day in coverage.learnt} | coverage.origins

    @property
    def start(self) -> str:
        went = "Went back to" if self.ancestor else "Went on from"
        origin = f"{went} version {self.parent.version}." if self.parent else f"Started cold: {self.cold_start}."
        if self.unlearnt:
            days = [f"{day} ({fault})" for day, fault in self.unlearnt.items()]
            more = f" and {len(days) - DAYS_NAMED} more" * (len(days) > DAYS_NAMED)
            origin += f" That unlearns {', '.join(days[:DAYS_NAMED])}{more}."
        if self.new_features:
            origin += f" New features: {', '.join(map(shown_name, self.new_features))}."
        cut = f" The oldest {self.rows_left_out:,} rows were left out, to fit the window."
        return origin + cut if self.rows_left_out else origin

    @property
    def train_rows(self) -> int:
        return sum(part.rows for part in self.train)

    @property
    def holdout_rows(self) -> int:
        return sum(part.rows for part in self.holdout)

    @property
    def run_name(self) -> str:
        """The run's name, which is the same for the same work. So running a day again makes no second version."""
        sections = {"model", "table", "train", "holdout", "gate", "serving"}
        settings = self.spec.model_dump(include=sections, exclude_defaults=True)
        slices = [[(part.id, part.revision) for part in parts] for parts in (self.train, self.holdout)]
        work = (extraction_settings(self.spec), settings, self.network_code, slices, self.baseline, self.parent)
        return f"{self.day}-{digest(*work, *filter(None, [self.snapshot, self.spec.release.canary_share]))[:10]}"
