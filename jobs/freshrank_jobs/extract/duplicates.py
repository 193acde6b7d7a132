"""Finds the rows that repeat an event, from their fingerprints alone.

Rows that share `logs.id` are copies, and so are those of a file that repeats another. Rows that share a precise time
and their features, among which are a user and an item that seldom meet, are copies unless their labels show that they
are separate impressions. Other repeats of a precise time are copies only if their number and their labels show it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from itertools import chain
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from freshrank.errors import InputError
from freshrank.history.clock import Clock
from freshrank.labels import UNKNOWN_LABEL
from freshrank.logs.arrays import Mask, integers, runs, starts_of_runs
from freshrank.logs.times import HOUR_MICROS
from freshrank.periods import Period
from freshrank.records.manifest import Manifest
from freshrank.records.row_hashes import CONTENT, FINGERPRINT, IS_NAMED, MAIN_LABEL, OUTCOME, STORED, SUBJECT
from freshrank.spec import Spec
from freshrank_jobs.extract.engine import DRIVER, Engine, Message, by_range, shares, unpacked
from freshrank_jobs.extract.slices import PLACE, POSITION_BITS, TIME, Moment, Splits, slice_numbers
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
# The fingerprints that one task searches.
ROWS_A_RANGE = 2_000_000
# What the search needs of each row. Earlier runs' shards have only the STORED ones.
MARKS = [*STORED.names, IS_NAMED, OUTCOME, CONTENT, TIME, PLACE]
# The number of a row's source, and below that its own in 32 bits.
_ROW = "__row"
Counts = NDArray[np.int64]
CHANCE = 1e-4
# Fewer copies than this share of the rows cannot lift a holdout's AUC.
LEAST_SHARE = 0.02
# These leave room for events that come in bursts, and for labels that follow closely from the features.
MOST_PAIRED, TRIPLES_MARGIN, LEAST_DISAGREEING = 0.5, 3, 0.3
# The repeats of a precise time are copies only if there are so many times more than chance would give.
EXCESS = 10
# Separate impressions disagree at least this often, and at least this share as often as unrelated rows would.
FEWEST_DISAGREEING, AS_UNRELATED, UPDATES_SHARE = 5, 0.4, 0.9


class Marked(NamedTuple):
    """Some rows of one day."""

    day: Period
    rows: int
    read: Callable[[Sequence[str]], pa.Table]


def find_copies(
    engine: Engine,
    spec: Spec,
    splits: Splits,
    days: Mapping[Period, DaySurvey],
    read: Sequence[Marked],
    known: Mapping[Period, tuple[Manifest, Sequence[Marked]]],
) -> dict[int, NDArray[np.int32]]:
    """Take the copies out of each day's survey, and return their numbers within each of `read`, by its index.

    `known` has the earlier periods that are not read.
    """
    search = _Search.of(spec, splits, days, {day: manifest for day, (manifest, _) in known.items()})
    stored = [marked for day in known.keys() & set(chain(*search.earlier.values())) for marked in known[day][1]]
    numbered = [(number, marked) for number, marked in enumerate([*read, *stored]) if marked.day in {*days, *known}]
    sizes = [marked.rows for _, marked in numbered]
    ranges, rows = len(groups := shares(numbered, sizes, ROWS_A_RANGE)), sum(sizes)
    # Most days have no repeat at all, which eight bytes of each row show.
    send = partial(_fingerprints, ranges)
    if not search.copied_splits and not engine.shuffle(send, groups, rows, (ranges, _any_repeat)):
        return {}
    ranges, findings = int(len(groups) * search.share) + 1, defaultdict[Period, _Findings](_Findings)
    for day, finding in engine.shuffle(partial(search.dealt, ranges), groups, 16 * rows, (ranges, search.searched)):
        findings[day] += finding
    copies = sum((_settled(spec, day, days[day], findings[day]) for day in sorted(findings)), _Copies())
    numbers = np.sort(np.concatenate([np.empty(0, np.int64), *copies.numbers]))
    return {int(numbers[start] >> 32): numbers[start:stop].astype(np.int32) for start, stop in runs(numbers >> 32)}


def _fingerprints(ranges: int, group: Sequence[tuple[int, Marked]]) -> Iterator[Message]:
    keys = np.sort(np.concatenate([integers(marked.read([FINGERPRINT]), FINGERPRINT) for _, marked in group]))
    return enumerate(np.split(keys, np.searchsorted(keys, [2**64 * at // ranges - 2**63 for at in range(1, ranges)])))


def _any_repeat(_: int, keys: list[NDArray[np.int64]]) -> list[Message]:
    return [] if np.diff(np.sort(np.concatenate(keys))).all() else [(DRIVER, True)]


@dataclass
class _Sums:
    def __add__(self, other: Self) -> Self:
        return type(self)(*(getattr(self, part.name) + getattr(other, part.name) for part in fields(self)))


@dataclass
class Repeats(_Sums):
    """Tells copies from rows that are merely alike, by how often rows repeat and whether their labels do too.

    Independent draws from any population obey two bounds. Of the rows that have at most two others like them, no more
    than 41% have exactly one. And pairs cannot be common unless triples are too. Copies break both, and repeat their
    label. The counts add up over ranges of fingerprints. Each list has the whole day's, and then its newest rows'.
    """

    # The groups of one, two, three and more alike rows. For the newest rows, the rows in such groups.
    sizes: NDArray[np.int64] = field(default_factory=lambda: np.zeros((2, 4), np.int64))
    # The pairs whose labels are both false, differ, or are both true. A third list has the repeats in any group.
    labels: NDArray[np.int64] = field(default_factory=lambda: np.zeros((3, 3), np.int64))
    expected: float = 0  # how many rows would repeat another's ids and time by chance

    @classmethod
    def of(cls, alike: Counts, sums: Counts, is_newest: Mask, is_first: Mask, chances: NDArray[np.float64]) -> Self:
        """`alike` has the size of each row's group, and `sums` the `label_sums` of `_Twins`."""
        sizes = [np.bincount(np.minimum(alike[which], 4), minlength=5)[1:] for which in (is_first, is_newest)]
        pairs = alike == 2
        labels = [np.bincount(counted, minlength=4)[1:] for counted in (sums[pairs], sums[pairs & is_newest], sums)]
        return cls(np.array(sizes), np.array(labels), float(chances.sum()))

    @property
    def are_copies(self) -> bool:
        """Tell whether rows that repeat another's features and precise time are too many to be distinct events."""
        from scipy.special import pdtrc

        (false, differing, true), repeats = self.labels[2], self.labels[2].sum()
        is_beyond_chance = repeats > EXCESS * self.expected and pdtrc(repeats - 1, self.expected) < 10 * CHANCE
        return bool(is_beyond_chance and differing <= min(false, true) * LEAST_DISAGREEING)

    @property
    def suspected_share(self) -> float:
        """Return the share of the day's distinct rows that come twice, or 0 if chance explains them."""
        (singles, pairs, triples, _), newest = self.sizes
        (agreeing, newest_agreeing, _), (differing, newest_differing, _) = self.labels[:, ::2].min(1), self.labels[:, 1]
        is_suspect = False
        if newest_agreeing > newest_differing or agreeing > differing:
            from scipy.special import bdtr, bdtrc, pdtr

            fewest_triples = pairs**2 / TRIPLES_MARGIN / max(singles, 1)
            too_alike = triples < fewest_triples and bdtr(differing, differing + agreeing, LEAST_DISAGREEING) < CHANCE
            is_common = agreeing > differing and pairs >= LEAST_SHARE * (singles + pairs)
            is_suspect = (is_common and (too_alike or pdtr(triples, fewest_triples) < CHANCE)) or (
                newest_agreeing > newest_differing and bdtrc(newest[1] - 1, newest[:3].sum(), MOST_PAIRED) < CHANCE
            )
        return float(pairs / self.sizes[0].sum()) if is_suspect else 0


@dataclass
class _Copies(_Sums):
    numbers: list[NDArray[np.int64]] = field(default_factory=list)
    content: int = 0  # the sum of their hashes
    sampled: list[int] = field(default_factory=list)  # the places of those that are in the day's sample
    late_positives: int = 0  # those whose main label is true, and was false in an earlier period's row


@dataclass
class _Findings(_Sums):
    """What some range of fingerprints shows of one day."""

    certain: _Copies = field(default_factory=_Copies)
    likely: _Copies = field(default_factory=_Copies)  # rows that repeat a user, an item and a precise time
    likely_labels: NDArray[np.int64] = field(default_factory=lambda: np.zeros(4, np.int64))  # see `are_separate`
    doubtful: _Copies = field(default_factory=_Copies)  # rows that repeat a precise time, but may be merely alike
    clashes: int = 0  # the rows that share their id with one of another user or item
    repeats: Repeats = field(default_factory=Repeats)  # among the rows that are not certain to be copies or not


@dataclass(frozen=True)
class _Search:
    has_id: bool
    earlier: Mapping[Period, Sequence[Period]]  # for each day that was read, the periods that it may repeat
    ticks: Mapping[Period, int | None]  # the unit of each day's times, if they are precise
    samples: Mapping[Period, list[Moment]]
    copied_splits: Mapping[Period, list[int]]  # those of the files that repeat another
    share: float  # of the fingerprints that are searched

    @classmethod
    def of(cls, spec: Spec, splits: Splits, days: Mapping[Period, DaySurvey], known: Mapping[Period, Manifest]) -> Self:
        rows = {day: known[day].kept for day in known} | {day: days[day].kept for day in days}
        files = {day: list(days[day].digests.values()) for day in days} | {day: known[day].files for day in known}
        earlier, copied = {}, dict[Period, list[int]]()
        for day, survey in days.items():
            before = sorted((other for other in rows if other < day), reverse=True)[:EARLIER_PERIODS]
            sizes = np.cumsum([rows[other] for other in before])
            first = Clock.of(spec).period_of(max(survey.start, 0)) if spec.logs.time else day
            earlier[day] = [d for at, d in enumerate(before) if not at or sizes[at] <= EARLIER_ROWS or d >= first]
            seen = {file_digest for other in before for file_digest in files[other]}
            for file, file_digest in survey.digests.items():
                if file_digest in seen and survey.file_changes[file] >= LEAST_CHANGES:
                    copied.setdefault(day, []).extend(splits.of_file(file))
                seen.add(file_digest)
        ticks = {day: survey.tick if spec.logs.time else None for day, survey in days.items()}
        share = 1 if spec.logs.id or any(ticks.values()) else min(SAMPLED_ROWS / max(rows[day] for day in days), 1)
        return cls(bool(spec.logs.id), earlier, ticks, {day: days[day].sample for day in days}, copied, share)

    def dealt(self, ranges: int, group: Sequence[tuple[int, Marked]]) -> Iterator[Message]:
        for number, (day, _, read) in group:
            marks = read(MARKS if day in self.earlier else STORED.names)
            is_searched = (integers(marks, FINGERPRINT) >> 32 & 0xFFFF) < self.share * 0x10000
            if day in self.earlier:
                marks = marks.append_column(_ROW, pa.array((number << 32) + np.arange(len(marks))))
            if day in self.copied_splits:
                is_copy = np.isin(integers(marks, PLACE) >> POSITION_BITS, self.copied_splits[day])
                is_searched &= ~is_copy
                yield DRIVER, (day, _Findings(self._copies(day, marks.filter(is_copy))))
            yield from by_range(marks.filter(is_searched), FINGERPRINT, ranges, day)

    def searched(self, _: int, dealt: list[tuple[Period, bytes]]) -> Iterator[Message]:
        days = {day: pa.concat_tables(unpacked(rows) for of, rows in dealt if of == day) for day in dict(dealt)}
        for day in days.keys() & self.earlier.keys():
            rows = days[day].take(np.argsort(integers(days[day], FINGERPRINT)))
            yield DRIVER, (day, self._within(day, rows, [days[other] for other in self.earlier[day] if other in days]))

    def _within(self, day: Period, rows: pa.Table, earlier: Sequence[pa.Table]) -> _Findings:
        keys, tick, twins = integers(rows, FINGERPRINT), self.ticks[day], _Twins.of(rows, earlier)
        is_first, hour_starts = starts_of_runs(keys), np.flatnonzero(starts_of_runs(keys >> 32))
        # How often the same ids meet within the hour, and so how likely they are to meet at one instant by chance.
        meetings = np.add.reduceat(is_first, hour_starts, dtype=np.int32).repeat(np.diff(hour_starts, append=len(keys)))
        chance = (meetings - 1) * ((tick or HOUR_MICROS) / HOUR_MICROS)
        is_named = np.asarray(rows[IS_NAMED]) & (self.has_id or (tick is not None and chance <= BUSY_SHARE))
        is_certain = is_named & (self.has_id | ~twins.clashes)
        newest = self.samples[day][int(len(self.samples[day]) * (1 - NEWEST_SHARE))]
        is_newest = slice_numbers([newest], integers(rows, TIME), integers(rows, PLACE)) > 0
        # A named row's group is not among the counted ones, so only its label tells.
        counted = np.where(is_named, 0, twins.sizes), twins.label_sums, is_newest, is_first, chance / 2
        copies, sums = self._copies(day, rows.filter(twins.is_repeat & is_certain)), twins.label_sums[is_certain]
        copies.late_positives = int(np.count_nonzero(twins.turns_true & is_certain & (integers(rows, MAIN_LABEL) == 1)))
        return _Findings(
            certain=copies if self.has_id else _Copies(),
            likely=_Copies() if self.has_id else copies,
            likely_labels=np.append(np.bincount(sums, minlength=4)[1:], twins.turns_true[is_certain].sum()),
            doubtful=self._copies(day, rows.filter(twins.is_repeat & ~is_certain)) if tick else _Copies(),
            clashes=int(np.count_nonzero(is_certain & twins.clashes)),
            repeats=Repeats.of(*(values[~is_certain] for values in counted)),
        )

    def _copies(self, day: Period, rows: pa.Table) -> _Copies:
        sampled = np.intersect1d(integers(rows, PLACE), [place for _, place in self.samples[day]])
        return _Copies([integers(rows, _ROW)], int(np.asarray(rows[CONTENT]).sum()), sampled.tolist())


class _Twins(NamedTuple):
    """For each of a day's rows, how it stands to the others of its fingerprint."""

    sizes: NDArray[np.int64]  # how many rows have that fingerprint
    is_repeat: Mask  # whether another of them would stay
    clashes: Mask  # whether that one has another subject
    label_sums: NDArray[np.int64]  # for a repeat, 1 plus its label and that one's; otherwise, or with a null, 0
    turns_true: Mask  # whether, of the two, the earlier one's label is false and the later one's true

    @classmethod
    def of(cls, today: pa.Table, earlier: Sequence[pa.Table]) -> Self:
        """An earlier day's row stays. Of a day's own, the one with the most true labels does, and then the first."""
        keys, stored = integers(today, FINGERPRINT), STORED.names
        shared = (rows.select(stored).filter(_among(rows, keys)) for rows in earlier)
        before = pa.concat_tables([STORED.empty_table(), *shared])
        is_later = ~starts_of_runs(keys)
        at = np.flatnonzero(is_later | np.roll(is_later, -1) | _among(today, np.sort(integers(before, FINGERPRINT))))
        at = at[np.lexsort([integers(today, name)[at] for name in (PLACE, TIME)])]
        at = at[places := np.argsort(-integers(today, OUTCOME)[at], kind="stable")]
        group = pa.concat_tables([before, today.select(stored).take(at)])
        _, firsts, numbers, sizes = np.unique(integers(group, FINGERPRINT), True, True, True)
        rows = np.arange(len(before), len(group))
        first, subjects, labels = firsts[numbers[rows]], integers(group, SUBJECT), integers(group, MAIN_LABEL)
        no = np.zeros(len(keys), np.bool_)
        twins = cls(np.ones_like(keys), no, no.copy(), np.zeros_like(keys), no.copy())
        twins.sizes[at], twins.is_repeat[at] = sizes[numbers[rows]], rows != first
        twins.clashes[at] = subjects[rows] != subjects[first]
        is_known = np.maximum(labels[rows], labels[first]) != UNKNOWN_LABEL
        twins.label_sums[at] = (is_known & (rows != first)) * (1 + labels[rows] + labels[first])
        is_after = places > np.append(np.full(len(before), -1), places)[first]
        twins.turns_true[at] = (twins.label_sums[at] == 2) & (is_after == (labels[rows] == 1))
        return twins


def _settled(spec: Spec, day: Period, survey: DaySurvey, findings: _Findings) -> _Copies:
    """Decide which of the day's repeats are copies, and take them out of its survey."""
    if findings.clashes > MAX_CLASHING_SHARE * survey.kept:
        raise InputError(
            f"logs.id ({spec.logs.id}) does not name one event: {findings.clashes:,} of the {survey.kept:,} rows of "
            f"{day} share it with a row of another user or item. Name a column that does, derive one, or leave "
            "logs.id out."
        )
    copies = findings.certain if are_separate(*findings.likely_labels) else findings.certain + findings.likely
    if any(map(len, findings.doubtful.numbers)) and findings.repeats.are_copies:
        copies += findings.doubtful
    else:
        survey.suspected_copies = findings.repeats.suspected_share
    if copies.late_positives > MAX_LATE_SHARE * survey.outcomes[None, spec.main_label, 1]:
        survey.late_positives = copies.late_positives
    survey.duplicates = sum(map(len, copies.numbers))
    survey.kept, survey.content = survey.kept - survey.duplicates, survey.content - copies.content
    if (stays := ~np.isin(survey.draws[:, 2], copies.sampled)).any():
        survey.draws = survey.draws[stays]
    return copies


def _among(rows: pa.Table, keys: NDArray[np.int64]) -> Mask:
    """Tell which of the rows have one of these sorted fingerprints."""
    sought = np.sort(integers(rows, FINGERPRINT))  # A search for sorted keys stays in the cache.
    shared = sought[keys.take(np.searchsorted(keys, sought), mode="clip") == sought] if len(keys) else keys
    return np.asarray(pc.is_in(rows[FINGERPRINT], pa.array(shared)))


def are_separate(false: int, differing: int, true: int, turning_true: int) -> bool:
    """Tell from the labels of some rows and their repeats whether each had an outcome of its own.

    Copies agree. Where a row is logged again with its click, the two differ, but always in the same way.
    """
    if differing < FEWEST_DISAGREEING:
        return False
    pairs = false + differing + true
    rate, are_updates = (true + differing / 2) / pairs, max(turning_true / differing, differing / pairs) > UPDATES_SHARE
    return differing >= AS_UNRELATED * 2 * rate * (1 - rate) * pairs and not are_updates
