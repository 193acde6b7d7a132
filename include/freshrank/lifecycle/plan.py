"""A plan says what a run will learn, from which dataset and which start, and what it is judged on."""

import math
from collections.abc import Iterable
from datetime import datetime
from itertools import accumulate
from typing import Literal

from freshrank.evaluation.results import OLD_ROLES
from freshrank.logs.input_files import extraction_settings, history_days
from freshrank.periods import Period
from freshrank.records.manifest import SLICES_A_CUT, Manifest, Slice
from freshrank.records.schema import Schema
from freshrank.spec import Spec
from freshrank.spec.features import shown_name
from freshrank.storage.documents import Document, Json, Value, digest, renamed

SkipReason = Literal["history", "quarantine", "rewritten"]
Origin = tuple[str, str]  # what `extraction_settings` gave, and a revision that was extracted with them
Fault = Literal["corrected", "excluded"]
DAYS_NAMED = 5
# One pass needs a few hundred steps to converge.
TARGET_STEPS = 256
# A larger batch is no faster per row on a CPU, while a GPU spends most of a smaller one on starting its kernels.
SMALLEST, LARGEST_ON_A_CPU, LARGEST_ON_AN_ACCELERATOR = 32, 4096, 65_536
# A run of fewer steps is over in seconds anyway, so its batch is not grown for speed.
STEPS_AFTER_GROWING = 2048
# A step's memory follows its lookups, so rows that have more than these make smaller batches.
LOOKUPS_A_ROW = 64


class DatasetVersion(Document):
    """Names the days that a run reads, each at one revision. Extraction publishes it."""

    KIND = "dataset"
    BY_PERIOD = ("revisions", "sizes", "beyond_history")

    day: Period
    settings: str  # what `extraction_settings` gave
    revisions: dict[Period, str]
    sizes: dict[Period, float]  # bytes of logs, for each of `revisions`
    beyond_history: list[Period] = []
    unread: list[Period] = []  # days within the history that were not read, because a person has excluded them
    found_crosses: list[list[str]] = []  # what `wide_crosses: auto` stands for in these records
    bytes_read: int = 0  # of the logs, by the job that made this dataset
    table_versions: dict[str, str] = {}  # of the Delta and Iceberg tables that were read
    undated: dict[str, int] = {}  # by reason, the rows of a log without {day} that cannot be put in any day
    notes: list[str] = []  # sentences on what may be wrong with the rows of `day`, such as joins that miss
    snapshot: str | None = None  # the blob with the counters and sequences as of the cutoff
    snapshot_cutoff: datetime | None = None  # the end of `day`, unless that was still under way
    joined_tables: str | None = None  # the blob with what an export carries of the joined tables

    def until(self, spec: Spec, day: Period) -> "DatasetVersion":
        """Return the dataset that a run for an earlier day would have had."""
        days = history_days(spec, day, dict.fromkeys(self.unread, 0.0) | self.sizes)
        read = [other for other in days if other in self.revisions]
        return DatasetVersion(
            day=day,
            settings=self.settings,
            found_crosses=self.found_crosses,
            table_versions=self.table_versions,
            revisions={other: self.revisions[other] for other in read},
            sizes={other: self.sizes[other] for other in read},
            beyond_history=sorted(
                other for other in (*self.beyond_history, *self.revisions, *self.unread) if other < days[0]
            ),
            unread=[other for other in self.unread if other in days],
        )


class Coverage(Value):
    """Which slices a model and its ancestors have learnt, and which they have passed over."""

    learnt: dict[Period, list[int]] = {}  # the indices of the slices
    skipped: dict[Period, SkipReason] = {}  # why the period's other slices were not learnt
    left_out: dict[Period, list[int]] = {}  # the slices that there was no time for
    # The revision at which every slice of a period had been learnt. Planning need not read such a manifest again.
    complete: dict[Period, str] = {}
    origins: dict[Period, Origin] = {}  # for each learnt period, the newest records that had the rows as learnt

    def has_learnt(self, part: Slice) -> bool:
        return part.index in self.learnt.get(part.day, ())

    def covers(self, part: Slice) -> bool:
        return self.has_learnt(part) or part.index in self.left_out.get(part.day, ())

    def overlaps(self, part: Slice) -> bool:
        """Tell whether the slice's day was learnt under other boundaries, so that any of its rows may have been."""
        return any(index // SLICES_A_CUT != part.index // SLICES_A_CUT for index in self.learnt.get(part.day, ()))

    def plus(self, slices: list[Slice], skipped: dict[Period, SkipReason], manifests: Iterable[Manifest]) -> "Coverage":
        """Return the coverage once `slices`, which come from these manifests, have been learnt too."""
        grown = self.model_copy(update={"learnt": _with(self.learnt, slices), "skipped": dict(sorted(skipped.items()))})
        complete = {
            manifest.day: manifest.revision for manifest in manifests if all(map(grown.has_learnt, manifest.slices))
        }
        return grown.model_copy(update={"complete": self.complete | complete})

    def leaving_out(self, slices: list[Slice]) -> "Coverage":
        gone, days = {(part.day, part.index) for part in slices}, {part.day for part in slices}
        kept = {day: [at for at in indices if (day, at) not in gone] for day, indices in self.learnt.items()}
        return Coverage(
            learnt={day: indices for day, indices in kept.items() if indices},
            skipped=self.skipped,
            left_out=_with(self.left_out, slices),
            complete={day: revision for day, revision in self.complete.items() if day not in days},
            origins={day: origin for day, origin in self.origins.items() if kept.get(day)},
        )


def _with(indices: dict[Period, list[int]], slices: list[Slice]) -> dict[Period, list[int]]:
    merged = dict(indices)
    for part in slices:
        merged[part.day] = [*merged.get(part.day, ()), part.index]
    return dict(sorted(merged.items()))


class Baseline(Value):
    version: int
    run: str


class Plan(Document):
    """What a run learns and holds out, and the models that it starts from and must beat. It precedes training."""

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
        return {
            day: (settings, revision) for day, revision in revisions.items() if day in coverage.learnt
        } | coverage.origins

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


def batch_size_for(rows: int) -> int:
    """Choose the plan's batch size, where the spec leaves it open."""
    return min(_power_of_two(max(rows / TARGET_STEPS, SMALLEST)), LARGEST_ON_A_CPU)


def batch_size_on(plan: Plan, workers: int, accelerated: bool) -> int:
    """Return the batch of all workers together. It is the plan's, or larger if the run is long and they have room."""
    if plan.spec.train.batch_size:
        return plan.batch_size
    largest = LARGEST_ON_A_CPU
    if accelerated:
        lookups = max((shard.lookups / shard.rows for part in plan.train for shard in part.shards), default=0)
        largest = max(_power_of_two(LARGEST_ON_AN_ACCELERATOR / max(lookups / LOOKUPS_A_ROW, 1)), largest)
    per_worker = plan.train_rows * plan.spec.train.keep_negatives / STEPS_AFTER_GROWING / workers
    return max(plan.batch_size, workers * min(_power_of_two(per_worker), largest))


def _power_of_two(most: float) -> int:
    return 1 << int(math.log2(max(most, 1)))
