"""Finds the rows that repeat an event, from their fingerprints alone. Nothing here starts Spark.

Rows that share `logs.id` are copies, and so are those of a file that repeats another. Rows that share a precise time
and their features, among which are a user and an item that seldom meet, are copies unless their labels show that they
are separate impressions. Other repeats of a precise time are copies only if their number and their labels show it.
"""

import json
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from freshrank.data_checks.repeats import Repeats, are_separate
from freshrank.errors import InputError
from freshrank.history.events import integers, starts_of_runs
from freshrank.history.files import range_of
from freshrank.logs.faults import Mask
from freshrank.periods import Period
from freshrank.records.fingerprints import FINGERPRINT, HOUR_MICROS, IS_NAMED, MAIN_LABEL, STORED, SUBJECT
from freshrank.records.manifest import Manifest
from freshrank.records.schema import UNKNOWN_LABEL, label_column
from freshrank.spec import Spec
from freshrank_jobs.extract.batches import Address, Batch, Dropped
from freshrank_jobs.extract.reading import runs
from freshrank_jobs.extract.survey import DaySurvey

# A day is compared with the period before it, and with up to so many while they are small or its rows reach into them.
EARLIER_PERIODS, EARLIER_ROWS = 7, 20_000_000
# Where no row can be dropped by its fingerprint, so many of a day's rows are enough to notice copies.
SAMPLED_ROWS = 500_000
# Two files with fewer changes from one row to the next could be the same by chance.
LEAST_CHANGES = 10
# A user and an item that meet in more than this share of an hour's instants may meet twice in one.
BUSY_SHARE = 1e-3
# Where more of a day's rows share their id with another user's or item's, it is no event's id.
MAX_CLASHING_SHARE = 0.01
# So many of a day's positives may be lost because an earlier period has their rows without them.
MAX_LATE_SHARE = 0.02
NEWEST_SHARE = 0.1
_CONTENT, _OUTCOME, _TIME, _ADDRESS, _POSITION, _ABOUT = "content", "outcome", "time", "address", "position", b"about"


def marks_of(batch: Batch) -> pa.Table:
    """Return what the search needs of a batch's kept rows."""
    labels = [batch.values[label_column(name)].to_numpy() for name in batch.spec.labels]
    outcome = np.sum([(own + 1) % (UNKNOWN_LABEL + 1) for own in labels], 0, np.int16)  # true over false over null
    own = {_CONTENT: batch.hashes, _OUTCOME: outcome, _TIME: batch.time, _POSITION: batch.places[batch.is_kept]}
    columns = dict(zip(batch.fingerprints.column_names, batch.fingerprints.columns, strict=True))
    return pa.table(columns | own, metadata={_ABOUT: json.dumps([batch.day, *batch.address])})


def stored_marks(day: Period, stored: pa.Table) -> pa.Table:
    """Return the same for the fingerprints that a shard of an earlier run has."""
    return stored.replace_schema_metadata({_ABOUT: json.dumps([day])})


@dataclass
class Copies:
    rows: int = 0
    content: int = 0  # the sum of their hashes
    places: Dropped = field(default_factory=Dropped)
    late_positives: int = 0  # those whose main label is true, and was false in an earlier period's row

    def add(self, other: "Copies") -> None:
        self.rows, self.content = self.rows + other.rows, self.content + other.content
        self.places.add(other.places)
        self.late_positives += other.late_positives


@dataclass
class Findings:
    """What some range of fingerprints shows of one day."""

    certain: Copies = field(default_factory=Copies)
    likely: Copies = field(default_factory=Copies)  # rows that repeat a user, an item and a precise time
    likely_labels: NDArray[np.int64] = field(default_factory=lambda: np.zeros(4, np.int64))  # see `are_separate`
    doubtful: Copies = field(default_factory=Copies)  # rows that repeat a precise time, but may be merely alike
    clashes: int = 0  # the rows that share their id with one of another user or item
    repeats: Repeats = field(default_factory=Repeats)  # among the rows that are not certain to be copies or not

    def add(self, other: "Findings") -> None:
        self.certain.add(other.certain)
        self.likely.add(other.likely)
        self.doubtful.add(other.doubtful)
        self.likely_labels = self.likely_labels + other.likely_labels
        self.clashes, self.repeats = self.clashes + other.clashes, self.repeats + other.repeats


@dataclass(frozen=True)
class Search:
    has_id: bool
    earlier: Mapping[Period, Sequence[Period]]  # for each day that was read, the periods that it may repeat
    ticks: Mapping[Period, int | None]  # the unit of each day's times, if they are precise
    newest: Mapping[Period, tuple[int, int, int]]  # the time, address and position at which a day's newest rows begin
    addresses: Sequence[Address]  # in the order of the rows
    copied_files: Collection[tuple[Period, str]]
    share: float  # of the fingerprints that are searched

    @classmethod
    def of(cls, spec: Spec, days: Mapping[Period, DaySurvey], known: Mapping[Period, Manifest]) -> "Search":
        """`known` has the manifests of the periods that are not read."""
        rows = {day: each.kept for day, each in known.items()} | {day: each.kept for day, each in days.items()}
        addresses = sorted({address for content in days.values() for address in content.addresses})
        earlier, newest, copied = {}, {}, set[tuple[Period, str]]()
        for day, content in days.items():
            before = sorted((other for other in rows if other < day), reverse=True)[:EARLIER_PERIODS]
            sizes, first = np.cumsum([rows[other] for other in before]), content.first_period(spec)
            earlier[day] = [
                other for at, other in enumerate(before) if not at or sizes[at] <= EARLIER_ROWS or other >= first
            ]
            seen = {n for other in before for n in (known[other].files if other in known else days[other].digests)}
            for name, own in sorted(content.contents.items()):
                copied |= {(day, name)} if own.digest in seen and own.changes >= LEAST_CHANGES else set()
                seen.add(own.digest)
            time, file, block, position = sorted(content.places)[int(len(content.places) * (1 - NEWEST_SHARE))]
            newest[day] = time, bisect_left(addresses, (file, block)), position
        ticks = {day: content.tick if spec.logs.time else None for day, content in days.items()}
        is_exact = spec.logs.id or any(ticks.values())
        share = 1 if is_exact else min(SAMPLED_ROWS / max(rows[day] for day in days), 1)
        return cls(bool(spec.logs.id), earlier, ticks, newest, addresses, copied, share)

    def dealt(self, marks: pa.Table, ranges: int) -> Iterator[tuple[int, pa.Table]]:
        """Split one batch's marks by the range of their fingerprints."""
        day, *address = json.loads(marks.schema.metadata[_ABOUT])
        if address and day not in self.earlier:
            return
        is_copy = bool(address) and (day, address[0]) in self.copied_files
        if address:
            number = bisect_left(self.addresses, tuple(address))
            marks = marks.append_column(_ADDRESS, pa.array(np.full(len(marks), number, np.int32)))
        if self.share < 1 and not is_copy:
            marks = marks.filter((integers(marks, FINGERPRINT) >> 32 & 0xFFFF) < self.share * 0x10000)
        numbers = range_of(integers(marks, FINGERPRINT), ranges).astype(np.uint16)
        order = np.argsort(numbers, kind="stable")
        marks = marks.take(order).replace_schema_metadata({_ABOUT: json.dumps([day, is_copy])})
        for start, stop in runs(numbers[order]):
            yield int(numbers[order[start]]), marks.slice(start, stop - start)

    def searched(self, dealt: Iterable[pa.Table]) -> dict[Period, Findings]:
        """Search one range."""
        found, held = defaultdict[Period, Findings](Findings), defaultdict[Period, list[pa.Table]](list)
        for marks in dealt:
            day, is_copy = json.loads(marks.schema.metadata[_ABOUT])
            if is_copy:
                found[day].certain.add(self._copies(day, marks))
            else:
                held[day].append(marks)
        days = {day: _by_fingerprint(pa.concat_tables(held.pop(day))) for day in list(held)}
        for day in days.keys() & self.earlier.keys():
            found[day].add(self._within(day, days[day], [days[other] for other in self.earlier[day] if other in days]))
        return dict(found)

    def alone(self, marks: Iterable[pa.Table]) -> dict[Period, Findings]:
        """Search all fingerprints at once."""
        return self.searched(own for table in marks for _, own in self.dealt(table, 1))

    def _within(self, day: Period, own: pa.Table, earlier: Sequence[pa.Table]) -> Findings:
        keys, tick, twins = integers(own, FINGERPRINT), self.ticks[day], _Twins.of(own, earlier)
        is_first, hour_starts = starts_of_runs(keys), np.flatnonzero(starts_of_runs(keys >> 32))
        # How often the same ids meet within the hour, and so how likely they are to meet at one instant by chance.
        meetings = np.add.reduceat(is_first, hour_starts, dtype=np.int32).repeat(np.diff(hour_starts, append=len(keys)))
        chance = (meetings - 1) * ((tick or HOUR_MICROS) / HOUR_MICROS)
        is_named = np.asarray(own[IS_NAMED]) & (self.has_id or (tick is not None and chance <= BUSY_SHARE))
        is_certain = is_named & (self.has_id | ~twins.clashes)
        # A named row's group is not among the counted ones, so only its label tells.
        counted = np.where(is_named, 0, twins.sizes), twins.label_sums, self._is_newest(day, own), is_first, chance / 2
        copies, sums = self._copies(day, own.filter(twins.is_repeat & is_certain)), twins.label_sums[is_certain]
        copies.late_positives = int(np.count_nonzero(twins.turns_true & is_certain & (integers(own, MAIN_LABEL) == 1)))
        return Findings(
            certain=copies if self.has_id else Copies(),
            likely=Copies() if self.has_id else copies,
            likely_labels=np.append(np.bincount(sums, minlength=4)[1:], twins.turns_true[is_certain].sum()),
            doubtful=self._copies(day, own.filter(twins.is_repeat & ~is_certain)) if tick else Copies(),
            clashes=int(np.count_nonzero(is_certain & twins.clashes)),
            repeats=Repeats.of(*(each[~is_certain] for each in counted)),
        )

    def _is_newest(self, day: Period, rows: pa.Table) -> Mask:
        is_later = np.ones(len(rows), np.bool_)
        for name, start in reversed(list(zip((_TIME, _ADDRESS, _POSITION), self.newest[day], strict=True))):
            is_later = ((own := np.asarray(rows[name])) > start) | ((own == start) & is_later)
        return is_later

    def _copies(self, day: Period, rows: pa.Table) -> Copies:
        found = Copies(len(rows), int(np.asarray(rows[_CONTENT]).sum()))
        rows = rows.sort_by([(_ADDRESS, "ascending"), (_POSITION, "ascending")])
        numbers, positions = integers(rows, _ADDRESS), integers(rows, _POSITION)
        for start, stop in runs(numbers):
            found.places.put(day, self.addresses[numbers[start]], positions[start:stop])
        return found


class _Twins(NamedTuple):
    """For each of a day's rows, how it stands to the others of its fingerprint."""

    sizes: NDArray[np.int64]  # how many rows have that fingerprint
    is_repeat: Mask  # whether another of them would stay
    clashes: Mask  # whether that one has another subject
    label_sums: NDArray[np.int64]  # for a repeat, 1 plus its label and that one's; otherwise, or with a null, 0
    turns_true: Mask  # whether, of the two, the earlier one's label is false and the later one's true

    @classmethod
    def of(cls, own: pa.Table, earlier: Sequence[pa.Table]) -> Self:
        """An earlier day's row stays. Of a day's own, the one with the most true labels does, and then the first."""
        keys, stored = integers(own, FINGERPRINT), STORED.names
        before = pa.concat_tables(
            [STORED.empty_table(), *(rows.select(stored).filter(_among(rows, keys)) for rows in earlier)]
        )
        is_later = ~starts_of_runs(keys)
        at = np.flatnonzero(is_later | np.roll(is_later, -1) | _among(own, np.sort(integers(before, FINGERPRINT))))
        at = at[np.lexsort([integers(own, name)[at] for name in (_POSITION, _ADDRESS, _TIME)])]
        at = at[places := np.argsort(-integers(own, _OUTCOME)[at], kind="stable")]
        group = pa.concat_tables([before, own.select(stored).take(at)])
        _, firsts, numbers, sizes = np.unique(integers(group, FINGERPRINT), True, True, True)
        rows = np.arange(len(before), len(group))
        first, subjects, labels = firsts[numbers[rows]], integers(group, SUBJECT), integers(group, MAIN_LABEL)
        no = np.zeros(len(keys), np.bool_)
        found = cls(np.ones_like(keys), no, no.copy(), np.zeros_like(keys), no.copy())
        found.sizes[at], found.is_repeat[at] = sizes[numbers[rows]], rows != first
        found.clashes[at] = subjects[rows] != subjects[first]
        is_known = np.maximum(labels[rows], labels[first]) != UNKNOWN_LABEL
        found.label_sums[at] = (is_known & (rows != first)) * (1 + labels[rows] + labels[first])
        is_after = places > np.append(np.full(len(before), -1), places)[first]
        found.turns_true[at] = (found.label_sums[at] == 2) & (is_after == (labels[rows] == 1))
        return found


def settle(spec: Spec, days: Mapping[Period, DaySurvey], ranges: Iterable[Mapping[Period, Findings]]) -> Dropped:
    """Take each day's copies out of its survey, and return where they are."""
    found, dropped = defaultdict[Period, Findings](Findings), Dropped()
    for day, own in (entry for each in ranges for entry in each.items()):
        found[day].add(own)
    for day, own in sorted(found.items()):
        content = days[day]
        if own.clashes > MAX_CLASHING_SHARE * content.kept:
            raise InputError(
                f"logs.id ({spec.logs.id}) does not name one event: {own.clashes:,} of the {content.kept:,} rows of "
                f"{day} share it with a row of another user or item. Name a column that does, derive one, or leave "
                "logs.id out."
            )
        if not are_separate(*own.likely_labels):
            own.certain.add(own.likely)
        if own.doubtful.rows and own.repeats.are_copies:
            own.certain.add(own.doubtful)
        else:
            content.suspected_copies = own.repeats.suspected_share
        if own.certain.late_positives > MAX_LATE_SHARE * content.outcomes[None, spec.main_label, 1]:
            content.late_positives = own.certain.late_positives
        content.leave_out(day, own.certain.rows, own.certain.content, own.certain.places)
        dropped.add(own.certain.places)
    return dropped


def without_duplicates(spec: Spec, day: Period, batches: Sequence[Batch], content: DaySurvey) -> list[Batch]:
    """Search a few batches in this process, as if they were all of one day. `content` is their survey."""
    search = Search.of(spec, {day: content}, {})
    marks = (marks_of(replace(batch, day=day)) for batch in batches if len(batch.time))
    dropped = settle(spec, {day: content}, [search.alone(marks)])
    return [batch.without(dropped.at(day, batch.address)) for batch in batches]


def _by_fingerprint(rows: pa.Table) -> pa.Table:
    return rows.take(np.argsort(integers(rows, FINGERPRINT)))


def _among(rows: pa.Table, keys: NDArray[np.int64]) -> Mask:
    """Tell which of the rows have one of these sorted fingerprints."""
    own = integers(rows, FINGERPRINT)
    return np.asarray(keys.take(np.searchsorted(keys, own), mode="clip") == own) if len(keys) else own != own
