"""Cuts a day into slices. Rows are ordered by time, and then by file, split and position."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import ClassVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from freshrank.history.clock import Clock
from freshrank.logs.arrays import integers
from freshrank.logs.parts import Part
from freshrank.logs.times import DAY_MICROS
from freshrank.periods import Period
from freshrank.records.manifest import SLICES_A_CUT
from freshrank.storage.documents import Document

# A row's place is the number of its split, and below that its position in so many bits.
TIME, PLACE, POSITION_BITS = "__time", "__place", 40
# A large day is cut into so many equal spans, and the last of them is halved so many times.
CLOCK_SLICES, HALVINGS = 24, 3
# That will not do if one span has more of the rows than this. A span with fewer sampled rows than this is no slice.
MOST_SHARE, FEWEST_SAMPLED = 0.15, 3
# Other days are cut into equal numbers of rows. A slice is the least that can be held out, so a huge day has more.
SLICES, MIN_SLICE_ROWS, LARGE_SLICE_ROWS, MAX_SLICES = 20, 100, 5_000_000, 200
MAX_TIED_SHARE = 0.05
_LAST_NAME = "\U0010ffff"

# A row's time and place, and the same as it is stored: its time, file, split and position.
Moment = tuple[int, int]
Start = tuple[int, str, int, int]


class Splits:
    """Numbers the splits that a job reads, in the order of their files' names."""

    OF_A_QUERY: ClassVar = "query", 0

    def __init__(self, parts: Iterable[Part]) -> None:
        self._splits = sorted({(part.name, part.split.block) for part in parts}) or [self.OF_A_QUERY]

    def number(self, file: str, block: int) -> int:
        return bisect_left(self._splits, (file, block))

    def of_file(self, file: str) -> range:
        return range(self.number(file, 0), self.number(file, 2**63))

    def start(self, moment: Moment) -> Start:
        return moment[0], *self._splits[moment[1] >> POSITION_BITS], moment[1] % (1 << POSITION_BITS)

    def moments(self, starts: Iterable[Start]) -> list[Moment]:
        """A start in a split that is gone moves to the next split's first row."""
        numbered = ((start, self.number(*start[1:3])) for start in starts)
        return [(s[0], (at << POSITION_BITS) + s[3] * (s[1:3] in self._splits[at : at + 1])) for s, at in numbered]


class Boundaries(Document):
    """Records where each slice of a day but the first begins. Later revisions keep these, and may add more."""

    KIND = "boundaries"

    starts: list[Start]
    end: Start  # no row delivered so far is after this
    files: list[str]
    first_index: int = 0


def by_the_clock(clock: Clock, day: Period) -> list[Moment]:
    """Return cuts that need no look at the rows. They reach into the periods beside it, as its rows may."""
    start, end = clock.start(day), clock.end(day)
    step = (end - start) // CLOCK_SLICES
    times = [*range(2 * start - end, 2 * end - start, step), *(end - (step >> n) for n in range(1, HALVINGS + 1))]
    return [(time, 0) for time in sorted(times)]


def span_of(rows: pa.Table) -> tuple[Moment, Moment]:
    """Return the first and the last of the rows."""
    times, places = integers(rows, TIME), integers(rows, PLACE)
    first, last = int(times.min()), int(times.max())
    return (first, int(places[times == first].min())), (last, int(places[times == last].max()))


def slice_numbers(cuts: Sequence[Moment], times: NDArray[np.int64], places: NDArray[np.int64]) -> NDArray[np.int64]:
    cut_times = np.array([*(time for time, _ in cuts), np.iinfo(np.int64).max])
    numbers = np.searchsorted(cut_times, times)
    tied = np.flatnonzero(cut_times[numbers] == times)
    tied_times, tied_places = times[tied], places[tied]
    for time, place in cuts if len(tied) else ():
        numbers[tied] += (tied_times == time) & (tied_places >= place)
    return numbers


def boundaries(
    sample: list[Start], rows: int, latest: Boundaries, earlier: Boundaries | None, clock_cuts: Sequence[Moment]
) -> Boundaries:
    """Choose where slices begin, given a sorted sample of the rows. `latest` has this delivery's end and files.

    Rows that come after an earlier delivery's last get slices of their own.
    """
    first_index = earlier.first_index if earlier else 0
    if earlier and not (earlier := _still_valid(earlier, latest, sample)):
        first_index += SLICES_A_CUT
    if earlier and latest.end <= earlier.end:
        return earlier.model_copy(update={"files": latest.files})
    if earlier or not (starts := _even_enough(clock_cuts, sample)):
        # A small day is one slice, or a holdout of a few days would be a few hundred files.
        count = 1 if rows < 10 * MIN_SLICE_ROWS else min(rows // MIN_SLICE_ROWS, SLICES)
        later = [start for start in sample if earlier is None or start > earlier.end]
        count = max(count, min(rows // LARGE_SLICE_ROWS, MAX_SLICES)) * len(later) // len(sample)
        starts = [*earlier.starts, (*earlier.end[:3], earlier.end[3] + 1)] if earlier else []
        starts += [later[len(later) * at // count] for at in range(1, count)]
    return latest.model_copy(update={"starts": starts, "first_index": first_index})


def _even_enough(cuts: Sequence[Moment], sample: list[Start]) -> list[Start]:
    """Return those of the cuts that have rows on both sides, or none if too many rows lie between two."""
    starts, counts = list[Start](), [0]
    for time, _ in cuts:
        if counts[-1] + FEWEST_SAMPLED <= (before := bisect_left(sample, (time,))) <= len(sample) - FEWEST_SAMPLED:
            starts.append((time, "", 0, 0))
            counts.append(before)
    return starts if np.diff([*counts, len(sample)]).max() <= MOST_SHARE * len(sample) else []


def _still_valid(earlier: Boundaries, latest: Boundaries, sample: list[Start]) -> Boundaries | None:
    """Return the earlier boundaries as they apply to this delivery, or None if they say nothing about its rows."""
    if earlier.starts and latest.end[0] < earlier.starts[0][0] - DAY_MICROS:  # Its times were read as quite other ones.
        return None
    if set(earlier.files) <= set(latest.files):
        return earlier
    # It was rewritten under other file names, so only a row's time tells which slice it was in.
    times = {time for time, file, _, _ in (*earlier.starts, earlier.end) if file}
    if sum(start[0] in times for start in sample) > max(MAX_TIED_SHARE * len(sample), len(times)):
        return None
    # Rows at a boundary's exact time go before it, so that no learnt row is held out.
    starts = [(time + bool(file), "", 0, 0) for time, file, _, _ in earlier.starts]
    return earlier.model_copy(update={"starts": starts, "end": (earlier.end[0], _LAST_NAME, 0, 0)})
