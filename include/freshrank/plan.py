"""What a run will learn, from which start, and what it will be judged on. Stored before training begins."""

from freshrank.coverage import Coverage
from freshrank.periods import Period
from freshrank.records.manifest import Slice
from freshrank.records.schema import Schema
from freshrank.spec import Spec
from freshrank.storage import Document, Value, digest
from freshrank.window import extraction_settings


class Rival(Value):
    version: int
    run: str


class Plan(Document):
    spec: Spec
    network_code: str | None  # a digest of a custom network's module
    day: Period
    rival: Rival | None
    anchor: Rival | None  # an older champion that none since has clearly beaten
    cold_start: str | None  # why the run does not go on from its rival; None when it does
    last_cold_start: Period
    train: list[Slice]
    holdout: list[Slice]
    coverage: Coverage  # once `train` is learnt
    batch_size: int
    rows_read: int  # in the periods that `train` and `holdout` draw on
    rows_rejected: dict[str, int]

    @property
    def columns(self) -> Schema:
        return Schema.of(self.spec)

    @property
    def parent(self) -> Rival | None:
        return None if self.cold_start else self.rival

    @property
    def start(self) -> str:
        return f"Went on from version {self.parent.version}." if self.parent else f"Started cold: {self.cold_start}."

    @property
    def train_rows(self) -> int:
        return sum(part.rows for part in self.train)

    @property
    def holdout_rows(self) -> int:
        return sum(part.rows for part in self.holdout)

    @property
    def run_name(self) -> str:
        """The same for the same work, which is why running a day again makes no second version."""
        settings = self.spec.model_dump(include={"model", "table", "train", "holdout", "gate"}, exclude_defaults=True)
        slices = [[(part.id, part.revision) for part in parts] for parts in (self.train, self.holdout)]
        work = (extraction_settings(self.spec), settings, self.network_code, slices, self.rival, self.parent)
        return f"{self.day}-{digest(*work)[:10]}"
