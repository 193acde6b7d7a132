"""The one pass over the logs. Only summaries come back to the driver.

A task sorts the rows that it has read into *pieces*, each of one slice, and writes each piece as a shard at once. A
piece that cannot be a shard yet becomes a *draft*: it is too small, its rows are sorted by their label or repeat each
other, or they need counters. Later tasks finish the drafts.
"""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from freshrank.errors import FreshrankError
from freshrank.history.clock import Clock
from freshrank.logs.arrays import concatenated, integers, runs
from freshrank.periods import Period
from freshrank.records.manifest import File, Manifest, Shard, Slice, by_shard
from freshrank.records.row_hashes import FINGERPRINT, MAIN_LABEL, mixed
from freshrank.records.schema import ROW_ID, Schema
from freshrank.records.shards import write_shard
from freshrank.spec import Spec
from freshrank.storage.documents import digest
from freshrank.storage.location import Location, Remote, filling
from freshrank_jobs.extract import duplicates
from freshrank_jobs.extract.batches import Batcher
from freshrank_jobs.extract.counters import Counters, Written
from freshrank_jobs.extract.drafts import (
    LEAST_SHARE,
    LEAST_SHARE_OF_MANY,
    MANY_TASKS,
    Draft,
    Piece,
    finish_shards,
    unfinished,
)
from freshrank_jobs.extract.duplicates import MARKS, Marked, find_copies
from freshrank_jobs.extract.engine import Engine, shares, spill, with_small_dictionaries
from freshrank_jobs.extract.reader import Logged
from freshrank_jobs.extract.slices import (
    PLACE,
    TIME,
    Boundaries,
    Moment,
    Splits,
    boundaries,
    by_the_clock,
    slice_numbers,
    span_of,
)
from freshrank_jobs.extract.survey import KEPT_REJECTS, DaySurvey, Surveys

if TYPE_CHECKING:  # Executors load this module, and have no use for the state.
    from freshrank.state.workspace import Workspace
    from freshrank_jobs.extract.selection import Selection

# A shard's rows have at most so many values, and take at most so much memory, whatever their features are.
SHARD_VALUES, SHARD_BYTES = 10_000_000, 128 << 20
# A task mixes the rows of so many shards.
SHARDS_MIXED = 3.2
# Rows count as sorted by their label if it changes from one to the next less than this share as often as by chance.
SORTED_SHARE = 0.25
# A task finishes the drafts of so many shards.
SHARDS_A_TASK = 2
# Each day's shards, with the index of their slice.
Shards = dict[Period, list[tuple[int, Shard]]]


def shard_rows(schema: Schema) -> int:
    return max(SHARD_VALUES // max(schema.fields + schema.numbers + schema.sequence_items // 4, 20), 1)


@dataclass(frozen=True)
class Writer:
    """What a task does with the rows that it reads. It makes the same pieces whether or not they may be shards."""

    batcher: Batcher
    last_day: Period
    cuts: Mapping[Period, Sequence[Moment]]  # of the days that have been cut before
    folders: Mapping[Period, Location]  # of the days whose pieces may be shards
    scratch: Location
    shard_rows: int
    tasks: int

    def __call__(self, task: int, tables: Iterable[Logged]) -> tuple[Surveys, list[Piece]]:
        surveys, held = defaultdict[Period | None, DaySurvey](DaySurvey), defaultdict[Period, list[pa.Table]](list)
        pieces, size = list[Piece](), 0.0
        most_rejects = KEPT_REJECTS // max(self.tasks, (task + 1) ** 2)  # A query's tasks are not known beforehand.

        def write_held() -> None:
            for day in list(held):
                pieces.extend(self._pieces(day, concatenated(held.pop(day)), task, len(pieces)))

        for batch in self.batcher.batches(tables):
            survey = surveys[batch.day]
            survey.add(DaySurvey.of(batch, max(most_rejects - len(survey.rejects), 0)))
            if batch.day and batch.day <= self.last_day and len(batch.time):
                held[batch.day].append(batch.rows)
                size += self._size(batch.rows)
            del batch  # Its logged columns are no longer needed.
            if size >= SHARDS_MIXED:
                write_held()
                size = 0
        write_held()
        return dict(surveys), pieces

    def _size(self, rows: pa.Table) -> float:
        return float(max(len(rows) / self.shard_rows, rows.nbytes / SHARD_BYTES))

    def _pieces(self, day: Period, rows: pa.Table, task: int, first_number: int) -> Iterator[Piece]:
        spec, least = self.batcher.spec, LEAST_SHARE_OF_MANY if self.tasks > MANY_TASKS else LEAST_SHARE
        rows, is_sorted = rows.combine_chunks(), _is_sorted(rows[MAIN_LABEL].to_numpy())
        may_be_shards = day in self.folders and not is_sorted and np.diff(np.sort(integers(rows, FINGERPRINT))).all()
        cuts, size = self.cuts[day] if day in self.cuts else by_the_clock(Clock.of(spec), day), self._size(rows)
        slices = slice_numbers(cuts if size >= LEAST_SHARE else [], integers(rows, TIME), integers(rows, PLACE))
        order = np.argsort(slices << 48 | (mixed(integers(rows, ROW_ID)) >> 16).view(np.int64))
        groups = (order[start:stop] for start, stop in runs(slices[order]))
        parts = (part for group in groups for part in np.array_split(group, math.ceil(size * len(group) / len(rows))))
        for number, taken in enumerate(filter(len, parts), first_number):
            piece, share, shard = pc.take(rows, taken, boundscheck=False), size * len(taken) / len(rows), None
            first, last = span_of(piece)
            if may_be_shards and share >= least and first[0] < last[0]:  # Rows of one time may be cut by place.
                with filling(self.folders[day]) as folder:
                    shard = write_shard(piece, Schema.of(spec), day, folder / f"task-{task:05}-{number:03}")
            kept = piece.select(MARKS) if shard else with_small_dictionaries(piece)
            file = spill(kept, self.scratch, "piece", None if isinstance(self.scratch, Path) else "lz4")
            yield Piece(day, task, len(piece), share, first, last, is_sorted, file, shard)


def _is_sorted(labels: NDArray[np.int8]) -> bool:
    rate = (is_true := labels == 1).mean()
    return bool(np.count_nonzero(is_true[1:] != is_true[:-1]) <= SORTED_SHARE * 2 * rate * (1 - rate) * len(labels))


@dataclass(frozen=True)
class Scan:
    """The result of the pass: each day's survey, and the pieces that hold its rows."""

    engine: Engine
    workspace: "Workspace"
    selection: "Selection"
    writer: Writer
    surveys: Surveys  # without the duplicates
    pieces: list[Piece]
    copies: Mapping[int, NDArray[np.int32]]  # the duplicates in each piece, by its index

    @classmethod
    def of(cls, workspace: "Workspace", selection: "Selection", folder: Callable[[Period], Location] | None) -> "Scan":
        """Read the days that lack records. Without a `folder` for each day's shards, there are only drafts."""
        days, spec, files = selection.days, selection.days.spec, selection.days.input_files
        engine = days.inventory.engine
        engine = engine if days.needs_spark else engine.after_reading(days.shaping(engine.spark).size)
        assert engine.scratch
        periods, splits = days.periods if spec.logs.by_day else days.only or (), Splits(days.reader.parts)
        earlier = {day: workspace.documents.get(Boundaries, boundaries_name(spec, day)) for day in periods}
        may_finish = folder and not (spec.features.history_keys or days.needs_spark)
        writer = Writer(
            Batcher(spec, days.where(files.day), splits, days.only, frozenset(days.from_joins)),
            last_day=files.day,
            cuts={day: splits.moments(cut.starts) for day, cut in earlier.items() if cut},
            folders={day: folder(day) for day in periods if folder and may_finish},
            scratch=engine.scratch / "drafts",
            shard_rows=shard_rows(Schema.of(spec)),
            tasks=max(len(days.reader.shares()), 1),
        )
        surveys, pieces = defaultdict[Period | None, DaySurvey](DaySurvey), list[Piece]()
        for task_surveys, task_pieces in days.map(writer):
            pieces += task_pieces
            for day, survey in task_surveys.items():
                surveys[day].add(survey)
        read, known = {piece.day: surveys[piece.day] for piece in pieces}, sorted(selection.known)
        near = {d for day in read for d in known[: bisect_right(known, day)][::-1][: duplicates.EARLIER_PERIODS]}
        stored = {day: _stored_marks(workspace, day, selection.known[day]) for day in near - read.keys()}
        marked = [Marked(piece.day, piece.rows, piece.read) for piece in pieces]
        copies = find_copies(engine, spec, splits, read, marked, stored) if read else {}
        return cls(engine, workspace, selection, writer, dict(surveys), pieces, copies)

    def cut(self, day: Period) -> Boundaries:
        """Choose the day's boundaries, and record them for its later revisions."""
        batcher, survey, documents = self.writer.batcher, self.surveys[day], self.workspace.documents
        sample, name = list(map(batcher.splits.start, survey.sample)), boundaries_name(batcher.spec, day)
        latest = Boundaries(starts=[], end=batcher.splits.start(survey.end), files=sorted(survey.file_digests))
        clock_cuts = by_the_clock(Clock.of(batcher.spec), day) if survey.kept >= self.writer.shard_rows else []
        with self.workspace.transaction():
            cut = boundaries(sample, survey.kept, latest, documents.get(Boundaries, name), clock_cuts)
            documents.put(name, cut)
        return cut

    def finish(
        self, cuts: Mapping[Period, Boundaries], folders: Mapping[Period, Location], counters: Counters | None
    ) -> tuple[Shards, list[Written]]:
        """Make shards of the days in `cuts`. Of the other days, `counters` may need the events."""
        moments: dict[Period, Sequence[Moment]] = dict.fromkeys(counters.fresh if counters else (), ())
        moments |= {day: self.writer.batcher.splits.moments(cut.starts) for day, cut in cuts.items()}
        first = {day: cuts[day].first_index if day in cuts else 0 for day in moments}
        shards, drafts = Shards({day: [] for day in cuts}), defaultdict[Period, list[Draft]](list)
        for at, piece in enumerate(self._without_wrong_shards(moments)):
            if piece.day in cuts and piece.shard:
                number = piece.slices(moments[piece.day])[0]
                shards[piece.day].append((first[piece.day] + number, piece.shard))
            elif piece.day in moments:
                drafts[piece.day].append((piece, self.copies.get(at, np.empty(0, np.int32))))
        todo = [shard for day in drafts for shard in unfinished(drafts[day], moments[day], first[day])]
        sizes = [shard.size for shard in todo]
        tasks, size = shares(todo, sizes, min(SHARDS_A_TASK, sum(sizes) / 4)), sum(sizes) * SHARD_VALUES
        write = partial(finish_shards, Schema.of(self.writer.batcher.spec), folders)
        if counters:
            finished, written = counters.run(self.engine, tasks, folders.keys(), size, write)
        else:
            finished, written = [entry for task in self.engine.map(write, tasks, size) for entry in task], []
        for day, number, shard in finished:
            shards[day].append((first[day] + number, shard))
        return shards, written

    def _without_wrong_shards(self, cuts: Mapping[Period, Sequence[Moment]]) -> list[Piece]:
        """A shard that has turned out to hold copies, or rows of two slices, is read again as a draft."""
        pieces = list(self.pieces)
        shards = ((at, piece) for at, piece in enumerate(pieces) if piece.shard and piece.day in cuts)
        wrong = {at: piece for at, piece in shards if at in self.copies or len(piece.slices(cuts[piece.day])) > 1}
        tasks, identity = {piece.task for piece in wrong.values()}, attrgetter("task", "day", "first", "last", "rows")
        again = self.selection.days.map(replace(self.writer, folders={}), tasks) if tasks else []
        drafts = {identity(piece): piece for _, task_pieces in again for piece in task_pieces}
        for at, piece in wrong.items():
            if identity(piece) not in drafts:
                raise FreshrankError(
                    f"The logs of {piece.day} changed while they were read. Run again once they are complete."
                )
            for file in (file for file in vars(piece.shard).values() if isinstance(file, File)):
                path = self.writer.folders[piece.day] / file.name
                path.remove_file() if isinstance(path, Remote) else path.unlink()
            pieces[at] = drafts[identity(piece)]
        return pieces


def boundaries_name(spec: Spec, day: Period) -> str:
    return f"{day}/boundaries-{digest(spec.logs.timing)}"


def _stored_marks(workspace: "Workspace", day: Period, revision: str) -> tuple[Manifest, list[Marked]]:
    manifest, folder = workspace.manifest(day, revision), workspace.revision(day, revision).location
    shards = (_StoredShard(shard, folder) for shard in by_shard(manifest.slices) if shard.shards[0].fingerprints)
    return manifest, [Marked(day, stored.shard.rows, stored.read) for stored in shards]


class _StoredShard(NamedTuple):
    """Stands in for the records, which an executor cannot locate without the state."""

    shard: Slice
    folder: Location

    def joinpath(self, *_: str) -> Location:
        return self.folder

    def read(self, columns: Sequence[str]) -> pa.Table:
        file = self.shard.shards[0].fingerprints
        assert file
        return pq.ParquetFile(pa.BufferReader(self.shard.read(self, file))).read(columns, use_threads=False)
