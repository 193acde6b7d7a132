"""A survey says what a day holds. Surveys are small, and merge over batches and tasks."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from freshrank.features.keys import salt
from freshrank.history.clock import MINUTE
from freshrank.labels import UNKNOWN_LABEL
from freshrank.logs.arrays import LINE, integers, mask, starts_of_runs, whole
from freshrank.logs.csv_files import CsvFile
from freshrank.logs.parts import LogFile
from freshrank.logs.rejections import FILTERED, Reason, Rejection, by_message
from freshrank.logs.values import as_text
from freshrank.periods import Period
from freshrank.records.row_hashes import FINGERPRINT, mixed
from freshrank.records.schema import label_column
from freshrank.spec import Spec
from freshrank.spec.common import mentioned
from freshrank.storage.documents import digest
from freshrank_jobs.extract.batches import Batch
from freshrank_jobs.extract.join_checks import JoinSurvey
from freshrank_jobs.extract.slices import PLACE, Moment, span_of

SAMPLED_ROWS = 1024
KEPT_REJECTS, KEPT_CHARACTERS = 20_000, 5000
# Times are as coarse as a unit if more than this share of them are whole multiples of it.
ROUND_SHARE = 0.2
LATE = "they repeat rows of an earlier period that lack the label, which logs.label_delay and a query would wait for"
Surveys = dict[Period | None, "DaySurvey"]
# A way to read the lines is right if so many of the values that it finds also occur in sound rows.
FITTING_SHARE = 0.9


class Reject(NamedTuple):
    day: Period | None
    rejection: Rejection
    file: str
    row: str  # the line if it is malformed, and else the columns that the spec uses, in JSON


@dataclass
class DaySurvey:
    kept: int = 0
    filtered: int = 0
    rejected: Counter[Rejection] = field(default_factory=Counter)
    rejects: list[Reject] = field(default_factory=list)  # some of the rejected rows
    # The rows by the reason to reject them or None, a label, and that label's value.
    outcomes: Counter[tuple[Rejection | None, str, int]] = field(default_factory=Counter)
    negatives: set[tuple[str, int]] = field(default_factory=set)  # each label, with each way in which it is false
    filled: set[str] = field(default_factory=set)  # the columns that have a value in some row
    content: int = 0  # a digest of the rows that depends neither on their order nor on their files
    file_digests: Counter[str] = field(default_factory=Counter)  # of each file's kept rows, in their order
    file_changes: Counter[str] = field(default_factory=Counter)  # how many of those differ from the one before
    # The lowest of the numbers that the rows have drawn, each with its row's time and place.
    draws: NDArray[np.int64] = field(default_factory=lambda: np.empty((0, 3), np.int64))
    start: int = 2**63 - 1  # the earliest time
    end: Moment = (-(2**63), 0)
    joins: JoinSurvey = field(default_factory=JoinSurvey)
    # The search for duplicates sets these three.
    duplicates: int = 0
    late_positives: int = 0  # the duplicates that bring an earlier period's row its label, if there are many
    suspected_copies: float = 0  # the share of the kept rows that seem to have a copy among them

    @classmethod
    def of(cls, batch: Batch, most_rejects: int) -> "DaySurvey":
        survey = cls(kept=len(batch.time))
        survey._count_faults(batch, most_rejects)
        if not survey.kept:
            return survey
        time, values, hashes, places = batch.time, batch.values, batch.hashes, integers(batch.rows, PLACE)
        for name, minus in batch.minus.items():
            is_minus = minus[batch.is_kept][values[label_column(name)].to_numpy() == 0]
            survey.negatives |= {(name, way) for way, rows in ((-1, is_minus), (0, ~is_minus)) if rows.any()}
        survey.filled = {name for name in values.column_names if values[name].null_count < len(values)}
        survey.joins, survey.content = JoinSurvey.of(batch), int(hashes.sum())
        (survey.start, _), survey.end = span_of(batch.rows)

        ids = integers(batch.rows, FINGERPRINT) if batch.spec.logs.id else 0
        blocks = batch.by_part([salt(str(block)) for _, block in batch.origins])
        starts = np.flatnonzero(starts_of_runs(batch.part_numbers))
        digests = np.add.reduceat(mixed(hashes ^ mixed(batch.position ^ blocks ^ ids)), starts)
        changes = np.add.reduceat(starts_of_runs(hashes), starts, dtype=np.int64) - 1
        for part, file_digest, file_changes in zip(batch.part_numbers[starts], digests, changes, strict=True):
            survey.file_digests[batch.origins[part][0]] += int(file_digest)
            survey.file_changes[batch.origins[part][0]] += int(file_changes)

        draws = (mixed(mixed(time) ^ mixed(batch.seeded)) >> np.uint64(1)).view(np.int64)
        drawn = np.argpartition(draws, min(SAMPLED_ROWS, len(draws) - 1))[:SAMPLED_ROWS]
        survey.draws = np.column_stack([draws[drawn], time[drawn], places[drawn]])
        return survey

    def _count_faults(self, batch: Batch, most_rejects: int) -> None:
        codes = batch.faults.dictionary_encode()
        reasons, numbers = [None, *codes.dictionary.to_pylist()], codes.indices.fill_null(-1).to_numpy() + 1
        for name in batch.spec.labels:
            counts = np.bincount(3 * numbers + _labels_with_malformed(batch, name))
            for cell in np.flatnonzero(counts).tolist():
                if (code := reasons[cell // 3]) != FILTERED:
                    self.outcomes[Rejection.from_code(code) if code else None, name, cell % 3] = int(counts[cell])
        by_code = dict(zip(codes.dictionary.to_pylist(), np.bincount(numbers)[1:].tolist(), strict=True))
        self.filtered = by_code.pop(FILTERED, 0)
        self.rejected.update({Rejection.from_code(code): rows for code, rows in by_code.items()})
        if self.rejected:
            rows = np.flatnonzero(mask(pc.not_equal(batch.faults, FILTERED)))
            rows = np.union1d(rows[:most_rejects], rows[np.unique(numbers[rows], return_index=True)[1]])
            self.rejects = [
                Reject(batch.day, Rejection.from_code(str(reasons[number])), file, row[:KEPT_CHARACTERS])
                for number, (file, row) in zip(numbers[rows], batch.as_logged(rows), strict=True)
            ]

    def add(self, other: "DaySurvey") -> None:
        numbered = enumerate(other.rejects, len(self.rejects))
        self.rejects += [row for at, row in numbered if at < KEPT_REJECTS or row.rejection not in self.rejected]
        self.kept, self.filtered = self.kept + other.kept, self.filtered + other.filtered
        for name in ("rejected", "outcomes", "negatives", "filled", "file_digests", "file_changes"):
            getattr(self, name).update(getattr(other, name))
        self.joins.add(other.joins)
        self.content += other.content
        self.start, self.end = min(self.start, other.start), max(self.end, other.end)
        draws = np.concatenate([self.draws, other.draws])
        self.draws = draws[np.argsort(draws[:, 0])[:SAMPLED_ROWS]]

    @property
    def rows(self) -> int:
        """Count the rows that passed the filter, whether they are usable or not."""
        return self.kept + self.duplicates + self.rejected.total()

    @property
    def sample(self) -> list[Moment]:
        return sorted((time, place) for _, time, place in self.draws.tolist())

    @property
    def tick(self) -> int | None:
        """Return the unit of the rows' times in microseconds, or None if they are no finer than minutes."""
        unit = next((unit for unit in (MINUTE, 10**6, 1000) if np.mean(self.draws[:, 1] % unit == 0) > ROUND_SHARE), 1)
        return None if unit == MINUTE else unit

    @property
    def digests(self) -> dict[str, int]:
        """Return the digest of each file whose rows are not all alike."""
        return {file: total % 2**64 for file, total in sorted(self.file_digests.items()) if self.file_changes[file]}

    def labels(self, spec: Spec, rejection: Rejection | None) -> dict[str, tuple[int, int]]:
        """Count the rows in which each label is true, and those in which it is known."""
        counts = {name: [self.outcomes[rejection, name, value] for value in (0, 1)] for name in spec.labels}
        return {name: (true, false + true) for name, (false, true) in counts.items() if false + true}

    def rejected_labels(self, spec: Spec) -> dict[str, dict[str, tuple[int, int]]]:
        late = {LATE: {spec.main_label: (self.late_positives,) * 2}} if self.late_positives else {}
        return {str(reason): labels for reason in self.rejected if (labels := self.labels(spec, reason))} | late

    def delivery(self, settings: str) -> str:
        """Name these rows, as they were read with these settings."""
        rejected = sorted(by_message(self.rejected).items())
        return digest(settings, self.kept, self.filtered, self.content % 2**64, rejected)


def _labels_with_malformed(batch: Batch, label: str) -> NDArray[np.int8]:
    """Return the label of every row, so that the data checks see whether the loss of malformed lines is biased.

    Such a line has the label of the sound rows with the same logged value.
    """
    labels = np.asarray(batch.all_values[label_column(label)]).copy()
    sources = set(mentioned(batch.spec.logs.definition(batch.spec.labels[label])))
    rows = np.flatnonzero(mask(pc.equal(batch.faults, Rejection(Reason.MALFORMED).code)))
    if not (len(rows) and batch.parts):
        return labels
    labels[rows] = UNKNOWN_LABEL  # An expression may have made something of the line's nulls.
    if len(columns := sources & batch.parts[0].sources.keys()) != 1 or not len(batch.time):
        return labels
    sound = whole(batch.logged[column := columns.pop()]).filter(batch.is_kept)
    if pa.types.is_nested(sound.type):
        return labels
    fitting = []
    for values in _readings(batch.parts[0].file, column, batch.logged[LINE].take(rows).to_pylist()):
        at = pc.index_in(texts := pa.array(values, pa.string()), as_text(sound), skip_nulls=True)
        if len(at) - at.null_count > FITTING_SHARE * (len(at) - texts.null_count):
            fitting.append(np.append(labels[batch.is_kept], UNKNOWN_LABEL)[at.fill_null(-1).to_numpy()])
    if len(fitting) == 1:
        labels[rows] = fitting[0]
    return labels


def _readings(file: LogFile, column: str, lines: list[str]) -> Iterator[list[str | None]]:
    """A stray separator shifts the fields after it, so those are counted from the line's end."""
    if not isinstance(file, CsvFile):
        value = re.compile(rf'"{re.escape(column.rpartition(".")[2])}"\s*:\s*"?([\w.-]+)["\s,}}]')
        yield [match[1] if (match := value.search(line)) else None for line in lines]
    elif column in (names := file.schema.names):
        at, rows = names.index(column), [line.replace('"', "").split(file.dialect.delimiter) for line in lines]
        if at < len(names) - 1:
            yield [row[at] if at < len(row) - 1 else None for row in rows]
        if at:
            yield [row[at - len(names)] if len(row) > len(names) else None for row in rows]
