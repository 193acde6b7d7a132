"""What a run will learn and what it will be judged on. Settled, and stored, before training starts."""

import math
from collections.abc import Sequence
from datetime import date

from freshrank.errors import RefusedError
from freshrank.records.manifest import Manifest, Slice
from freshrank.records.schema import Schema
from freshrank.spec import Holdout, Spec
from freshrank.storage import Document, Value, digest
from freshrank.window import extraction_settings

# One pass needs a few hundred steps to converge, and past 4,096 rows a batch is no faster per row.
TARGET_STEPS = 256
BATCH_SIZES = (32, 4096)


class Rival(Value):
    version: int
    run: str


class Plan(Document):
    spec: Spec
    day: date
    rival: Rival | None
    train: list[Slice]
    holdout: list[Slice]
    batch_size: int
    rows_read: int
    rows_rejected: dict[str, int]

    @property
    def columns(self) -> Schema:
        return Schema.of(self.spec)

    @property
    def train_rows(self) -> int:
        return sum(part.rows for part in self.train)

    @property
    def holdout_rows(self) -> int:
        return sum(part.rows for part in self.holdout)

    @property
    def run_name(self) -> str:
        """The same for the same work, which is why running a day again makes no second version."""
        settings = self.spec.model_dump(include={"model", "train", "holdout", "gate"}, exclude_defaults=True)
        slices = [[(part.id, part.revision) for part in parts] for parts in (self.train, self.holdout)]
        return f"{self.day}-{digest(extraction_settings(self.spec), settings, slices, self.rival)[:10]}"


def make_plan(spec: Spec, manifests: Sequence[Manifest], rival: Rival | None, seen_by_rival: set[str]) -> Plan:
    """Plan the run for the last of `manifests`, which are oldest first."""
    slices = [part for manifest in manifests for part in manifest.slices]
    held = _holdout_length(slices, spec.holdout, manifests[-1].kept, seen_by_rival)
    if not held:
        raise RefusedError(
            f"The {sum(part.rows for part in slices):,} rows up to {manifests[-1].day} are too few to both learn from "
            "and judge on. Gather more logs, or lengthen train.history."
        )
    train, holdout = slices[:-held], slices[-held:]
    rejected: dict[str, int] = {}
    for manifest in manifests:
        rejected |= {reason: rejected.get(reason, 0) + rows for reason, rows in manifest.rejected.items()}
    return Plan(
        spec=spec,
        day=manifests[-1].day,
        rival=rival,
        train=train,
        holdout=holdout,
        batch_size=spec.train.batch_size or batch_size_for(sum(part.rows for part in train)),
        rows_read=sum(manifest.read_rows for manifest in manifests),
        rows_rejected=rejected,
    )


def batch_size_for(rows: int) -> int:
    smallest, largest = BATCH_SIZES
    return min(1 << int(math.log2(max(rows / TARGET_STEPS, smallest))), largest)


def _holdout_length(slices: Sequence[Slice], wanted: Holdout, day_rows: int, seen: set[str]) -> int:
    """How many of the newest slices to hold out: never most of the rows, and none that the rival has learnt."""
    limit = sum(part.rows for part in slices) / 2
    length = rows = positives = 0
    for part in reversed(slices):
        enough_of_each = min(positives, rows - positives) >= wanted.min_positives
        # Slices are only about equal, so the share is met to the nearest slice. The floors are met in full.
        if enough_of_each and rows >= wanted.min_rows and rows + part.rows / 2 >= wanted.fraction * day_rows:
            break
        if rows + part.rows > limit or part.id in seen:
            break
        length, rows, positives = length + 1, rows + part.rows, positives + part.positives()
    return length
