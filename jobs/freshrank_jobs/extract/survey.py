"""A survey says what a day holds and where to slice it. Surveys are small, and merge over batches and tasks."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from freshrank.features.keys import salt
from freshrank.history.clock import MINUTE, Clock
from freshrank.logs.faults import mask
from freshrank.logs.rejections import FILTERED, Rejection, by_message
from freshrank.logs.times import DAY_MICROS
from freshrank.periods import Period
from freshrank.records.fingerprints import FINGERPRINT
from freshrank.records.manifest import SLICES_A_CUT
from freshrank.records.row_hashes import mixed
from freshrank.records.schema import label_column
from freshrank.spec import Spec
from freshrank.storage.documents import Document, digest
from freshrank_jobs.extract.batches import QUERY, Address, Batch, Dropped
from freshrank_jobs.extract.join_checks import JoinSurvey
from freshrank_jobs.extract.malformed import labels_with_malformed

SAMPLED_PLACES = 1024
MIN_SLICE_ROWS = 100
SLICES = 20
# A slice is the least that can be held out, so a huge day has more of them.
LARGE_SLICE_ROWS, MAX_SLICES = 5_000_000, 200
MAX_TIED_SHARE = 0.05
KEPT_REJECTS, KEPT_CHARACTERS = 20_000, 5000
# Times are as coarse as a unit if more than this share of them are whole multiples of it.
ROUND_SHARE = 0.2
LATE = "they repeat rows of an earlier period that lack the label, which logs.label_delay and a query would wait for"
_LAST_NAME = "\U0010ffff"

# Rows are ordered by time, and then by file, split and position.
Place = tuple[int, str, int, int]
Surveys = dict[Period | None, "DaySurvey"]


@dataclass(frozen=True)
class Reject:
    day: Period | None
    rejection: Rejection
    file: str
    row: str  # the line if it is malformed, and else the columns that the spec uses, in JSON


class Boundaries(Document):
    """Records where each slice of a day but the first begins. Later revisions keep these, and may add more."""

    KIND = "boundaries"

    starts: list[Place]
    end: Place  # no row delivered so far is after this
    files: list[str]
    first_index: int = 0

    def by_time_alone(self) -> "Boundaries":
        """Drop the file positions. Rows at a boundary's exact time go before it, so no learnt row is held out."""
        starts = [(start[0] + 1, "", 0, 0) for start in self.starts]
        return self.model_copy(update={"starts": starts, "end": (self.end[0], _LAST_NAME, 0, 0)})


class FileContent(NamedTuple):
    digest: int = 0  # of the kept rows, in their order
    changes: int = 0  # how many rows differ from the one before


@dataclass
class DaySurvey:
    kept: int = 0
    duplicates: int = 0
    late_positives: int = 0  # the duplicates that bring an earlier period's row its label, if there are many
    suspected_copies: float = 0  # the share of the kept rows that seem to have a copy among them
    rejected: Counter[Rejection] = field(default_factory=Counter)
    filtered: int = 0
    rejects: list[Reject] = field(default_factory=list)  # some of the rejected rows
    negatives: set[tuple[str, int]] = field(default_factory=set)  # each label, with each way in which it is false
    filled: set[str] = field(default_factory=set)  # the columns that have a value in some row
    content: int = 0  # a digest of the rows that depends neither on their order nor on their files
    draws: list[tuple[int, Place]] = field(default_factory=list)  # the places that drew the lowest numbers
    start: int = 2**63 - 1  # the earliest time
    end: Place = (-(2**63), "", 0, 0)
    contents: dict[str, FileContent] = field(default_factory=dict)  # of each file
    addresses: set[Address] = field(default_factory=set)
    earlier_delivery: str = ""  # set if only an undated table has changed since the day was last read
    joins: JoinSurvey = field(default_factory=JoinSurvey)
    # The rows by the reason to reject them or None, a label, and that label's value.
    outcomes: Counter[tuple[Rejection | None, str, int]] = field(default_factory=Counter)

    @classmethod
    def of(cls, batch: Batch, most_rejects: int) -> "DaySurvey":
        found, faults = cls(kept=len(batch.time)), batch.converted.faults
        for entry in pc.value_counts(faults.drop_null()).to_pylist():
            if entry["values"] == FILTERED:
                found.filtered = entry["counts"]
            else:
                found.rejected[Rejection.from_code(entry["values"])] = entry["counts"]
        if found.rejected:
            rows = np.flatnonzero(mask(pc.not_equal(faults, FILTERED)))
            firsts = np.unique(faults.take(rows).dictionary_encode().indices.to_numpy(), return_index=True)[1]
            rows, file = (
                np.union1d(rows[:most_rejects], rows[firsts]),
                str(batch.part.file.location if batch.part else QUERY),
            )
            pairs = zip(faults.take(rows).to_pylist(), batch.as_logged(rows), strict=True)
            found.rejects = [
                Reject(batch.day, Rejection.from_code(code), file, row[:KEPT_CHARACTERS]) for code, row in pairs
            ]
        found.outcomes = _outcomes(batch)
        if not found.kept:
            return found
        time, position, values, (file, block) = batch.time, batch.position, batch.values, batch.origin
        for name, minus in batch.converted.minus.items():
            false = minus[batch.is_kept][values[label_column(name)].to_numpy() == 0]
            found.negatives |= {(name, -1)} if false.any() else set()
            found.negatives |= set() if false.all() else {(name, 0)}
        found.filled = {name for name in values.column_names if values[name].null_count < len(values)}
        found.joins = JoinSurvey.of(batch)
        hashes, found.addresses = batch.hashes, {batch.address}
        ids = batch.fingerprints[FINGERPRINT].to_numpy() if batch.spec.logs.id else 0
        in_order = int(mixed(hashes ^ mixed(position ^ salt(str(block)) ^ ids)).sum())
        found.content = int(hashes.sum())
        found.contents = {file: FileContent(in_order, int((hashes[1:] != hashes[:-1]).sum()))}
        draws = mixed(mixed(time) ^ mixed(position ^ salt(file, str(block))))
        drawn = np.argpartition(draws, min(SAMPLED_PLACES, len(draws) - 1))[:SAMPLED_PLACES]
        triples = zip(draws[drawn].tolist(), time[drawn].tolist(), position[drawn].tolist(), strict=True)
        found.draws = [(draw, (at, file, block, row)) for draw, at, row in triples]
        found.start = int(time.min())
        found.end = int(time.max()), file, block, int(position[time == time.max()].max())
        return found

    def add(self, other: "DaySurvey") -> None:
        self.rejects += [
            each
            for at, each in enumerate(other.rejects, len(self.rejects))
            if at < KEPT_REJECTS or each.rejection not in self.rejected
        ]
        self.kept, self.filtered = self.kept + other.kept, self.filtered + other.filtered
        self.rejected += other.rejected
        self.negatives |= other.negatives
        self.filled |= other.filled
        self.addresses |= other.addresses
        self.outcomes += other.outcomes
        self.joins.add(other.joins)
        for name, theirs in other.contents.items():
            ours = self.contents.get(name, FileContent())
            self.contents[name] = FileContent((ours.digest + theirs.digest) % 2**64, ours.changes + theirs.changes)
        self.content, self.end = (self.content + other.content) % 2**64, max(self.end, other.end)
        self.start, self.draws = min(self.start, other.start), sorted(self.draws + other.draws)[:SAMPLED_PLACES]

    def leave_out(self, day: Period, rows: int, content: int, dropped: Dropped) -> None:
        """Count these kept rows as duplicates. `content` is the sum of their hashes."""
        self.kept, self.duplicates, self.content = self.kept - rows, rows, (self.content - content) % 2**64
        gone = cache(partial(dropped.at, day))
        self.draws = [draw for draw in self.draws if draw[1][3] not in gone(draw[1][1:3])] or self.draws

    @property
    def tick(self) -> int | None:
        """Return the unit of the rows' times in microseconds, or None if they are no finer than minutes."""
        times = np.array([place[0] for place in self.places])
        unit = next((unit for unit in (MINUTE, 10**6, 1000) if np.mean(times % unit == 0) > ROUND_SHARE), 1)
        return None if unit == MINUTE else unit

    def first_period(self, spec: Spec) -> Period:
        """Return the period of the earliest time, or one after all others if the rows have no times."""
        return Clock.of(spec).period_of(max(self.start, 0)) if spec.logs.time else _LAST_NAME

    def labels(self, spec: Spec, rejection: Rejection | None) -> dict[str, tuple[int, int]]:
        """Count the rows in which each label is true, and those in which it is known."""
        counts = {name: [self.outcomes[rejection, name, value] for value in (0, 1)] for name in spec.labels}
        return {name: (true, false + true) for name, (false, true) in counts.items() if false + true}

    def rejected_labels(self, spec: Spec) -> dict[str, dict[str, tuple[int, int]]]:
        late = {LATE: {spec.main_label: (self.late_positives,) * 2}} if self.late_positives else {}
        return {str(reason): own for reason in self.rejected if (own := self.labels(spec, reason))} | late

    @property
    def digests(self) -> list[int]:
        return sorted({own.digest for own in self.contents.values() if own.changes})

    @property
    def places(self) -> list[Place]:
        return [place for _, place in self.draws]

    @property
    def files(self) -> list[str]:
        return sorted(self.contents)

    @property
    def rows(self) -> int:
        """Count the rows that passed the filter, whether they are usable or not."""
        return self.kept + self.duplicates + self.rejected.total()

    def delivery(self, settings: str) -> str:
        """Name these rows, as they were read with these settings."""
        rejected = sorted(by_message(self.rejected).items())
        return self.earlier_delivery or digest(settings, self.kept, self.filtered, self.content, rejected)

    def boundaries(self, earlier: Boundaries | None) -> Boundaries:
        """Choose where slices begin. Rows that come after an earlier delivery's last get slices of their own."""
        first_index = earlier.first_index if earlier else 0
        if earlier and earlier.starts and self.end[0] < earlier.starts[0][0] - DAY_MICROS:
            # The day's times were read as quite other ones, so its slices say nothing about these rows.
            earlier, first_index = None, first_index + SLICES_A_CUT
        if earlier and not set(earlier.files) <= set(self.files):
            # The day was rewritten under other file names, so only a row's time tells which slice it was in.
            times = {place[0] for place in (*earlier.starts, earlier.end)}
            if sum(place[0] in times for place in self.places) > max(MAX_TIED_SHARE * len(self.places), len(times)):
                earlier, first_index = None, first_index + SLICES_A_CUT
            else:
                earlier = earlier.by_time_alone()
        if earlier and self.end <= earlier.end:
            return earlier.model_copy(update={"files": self.files})
        # A small day is one slice, or a holdout of a few days would be a few hundred files.
        count = 1 if self.kept < 10 * MIN_SLICE_ROWS else min(self.kept // MIN_SLICE_ROWS, SLICES)
        count = max(count, min(self.kept // LARGE_SLICE_ROWS, MAX_SLICES))
        places = sorted(place for place in self.places if earlier is None or place > earlier.end)
        count = count * len(places) // len(self.places)
        kept = [*earlier.starts, (*earlier.end[:3], earlier.end[3] + 1)] if earlier else []
        starts = kept + [places[len(places) * at // count] for at in range(1, count)]
        return Boundaries(starts=starts, end=self.end, files=self.files, first_index=first_index)


def _outcomes(batch: Batch) -> Counter[tuple[Rejection | None, str, int]]:
    codes, found = batch.converted.faults.dictionary_encode(), Counter[tuple[Rejection | None, str, int]]()
    reasons, at = [None, *codes.dictionary.to_pylist()], codes.indices.fill_null(-1).to_numpy() + 1
    for name in batch.spec.labels:
        counts = np.bincount(3 * at + labels_with_malformed(batch, name))
        for cell in np.flatnonzero(counts).tolist():
            if (code := reasons[cell // 3]) != FILTERED:
                found[Rejection.from_code(code) if code else None, name, cell % 3] = int(counts[cell])
    return found
