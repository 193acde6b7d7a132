"""The first pass over the logs surveys each day, and finds its duplicates. Only summaries leave the executors."""

import math
import pickle
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark import StorageLevel
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sql

from freshrank.logs.files import Wanted
from freshrank.logs.input_files import InputFiles
from freshrank.periods import Period
from freshrank.records.manifest import Manifest, Slice, by_shard, delivery_of
from freshrank.spec import Spec
from freshrank.state.datasets import reusable_revisions
from freshrank.state.workspace import Workspace
from freshrank.storage.location import Location
from freshrank_jobs.extract.batches import PACK, Batcher, Dropped
from freshrank_jobs.extract.duplicates import EARLIER_PERIODS, Findings, Search, marks_of, settle, stored_marks
from freshrank_jobs.extract.frames import mapped, numbered_tasks
from freshrank_jobs.extract.inventory import Inventory
from freshrank_jobs.extract.reading import packed, unpacked
from freshrank_jobs.extract.selection import Selection, select
from freshrank_jobs.extract.shaping import in_packs
from freshrank_jobs.extract.survey import KEPT_REJECTS, DaySurvey, Surveys

TASKS_MERGED_BY_THE_DRIVER = 64
# The fingerprints that one task searches. The driver searches so many itself, in less time than tasks take to start.
ROWS_A_RANGE, ROWS_ON_THE_DRIVER = 2_000_000, 1_000_000


def rows_to_read(
    spark: SparkSession, workspace: Workspace, spec: Spec, input_files: InputFiles
) -> tuple[Selection, Batcher, DataFrame]:
    """Return the days that lack records, and the batcher that turns what the frame holds into their rows."""
    selection = select(workspace, spec, input_files, Inventory(Wanted.of(spec), partial(mapped, spark)))
    batcher = selection.days.batcher(spark.sparkContext.defaultParallelism)
    if selection.days.needs_spark:
        packs = in_packs(selection.days.shaped(lambda: spark))
        return selection, batcher, packs.withColumn(PACK, sql.monotonically_increasing_id())
    return selection, batcher, numbered_tasks(spark, len(batcher.tasks))


class FirstPass(NamedTuple):
    """Each day's survey, and what the second pass needs to read the same rows without their duplicates."""

    selection: Selection
    batcher: Batcher
    given: DataFrame
    found: Surveys

    @classmethod
    def of(
        cls, spark: SparkSession, workspace: Workspace, spec: Spec, input_files: InputFiles, cleanup: ExitStack
    ) -> "FirstPass":
        selection, batcher, given = rows_to_read(spark, workspace, spec, input_files)
        if selection.days.needs_spark:
            # Both passes then see the same rows, and Spark computes them once.
            cleanup.callback(given.persist(StorageLevel.DISK_ONLY).unpersist)
        tasks = len(batcher.reader.tasks(1)) or spark.sparkContext.defaultParallelism
        read = given.mapInArrow(partial(_read, batcher, max(KEPT_REJECTS // tasks, 1)), "found binary, marks binary")
        try:
            found = _surveys(read.persist(StorageLevel.DISK_ONLY).select("found").dropna(), tasks)
            days = {day: content for day, content in found.items() if day and day <= input_files.day and content.kept}
            dropped = _duplicates(read.select("marks").dropna(), workspace, spec, days, selection.known)
        finally:
            read.unpersist()
        earlier = {day: name for day, name in selection.unjoined(days).items() if day < input_files.day}
        for day, revision in reusable_revisions(workspace, input_files.settings, earlier).items():
            days[day].earlier_delivery = delivery_of(revision)
        return cls(selection, replace(batcher, dropped=dropped), given, found)


def _read(batcher: Batcher, most_rejects: int, given: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    days, nothing = defaultdict[Period | None, DaySurvey](DaySurvey), pa.nulls(1, pa.binary())
    for batch in batcher.batches(given):
        days[batch.day].add(DaySurvey.of(batch, max(most_rejects - len(days[batch.day].rejects), 0)))
        if len(batch.time):
            yield pa.record_batch({"found": nothing, "marks": packed(marks_of(batch))})
    yield pa.record_batch({"found": [pickle.dumps(dict(days))], "marks": nothing})


def _surveys(found: DataFrame, tasks: int) -> Surveys:
    def merged(pickled: Iterable[bytes]) -> Surveys:
        days: Surveys = defaultdict(DaySurvey)
        for day, content in (entry for each in pickled for entry in pickle.loads(each).items()):
            days[day].add(content)
        return dict(days)

    def merge(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        surveys = merged(each for batch in batches for each in batch["found"].to_pylist())
        yield pa.record_batch({"found": [pickle.dumps(surveys)]})

    if tasks > TASKS_MERGED_BY_THE_DRIVER:
        found = found.repartition(math.isqrt(tasks)).mapInArrow(merge, "found binary")
    return merged(row.found for row in found.collect())


def _duplicates(
    marks: DataFrame, workspace: Workspace, spec: Spec, days: Mapping[Period, DaySurvey], known: Mapping[Period, str]
) -> Dropped:
    if not days:
        return Dropped()
    near = {other for day in days for other in sorted(each for each in known if each < day)[-EARLIER_PERIODS:]}
    manifests = {day: workspace.manifest(day, known[day]) for day in near - days.keys()}
    search = Search.of(spec, days, manifests)
    earlier = [manifests[day] for day in manifests.keys() & set(chain(*search.earlier.values()))]
    shards = [
        _StoredShard(shard, workspace.revision(each.day, each.revision).location)
        for each in earlier
        for shard in by_shard(each.slices)
        if shard.shards[0].fingerprints
    ]
    read: list[Manifest | DaySurvey] = [*earlier, *days.values()]
    if (rows := sum(each.kept for each in read)) > ROWS_ON_THE_DRIVER:
        ranges = max(int(rows * search.share) // ROWS_A_RANGE + 1, marks.sparkSession.sparkContext.defaultParallelism)
        return settle(spec, days, _on_executors(search, marks, shards, ranges))
    tables = chain(map(unpacked, marks.toArrow()["marks"]), map(_StoredShard.marks, shards))
    return settle(spec, days, [search.alone(tables)])


class _StoredShard(NamedTuple):
    """Stands in for the records, which an executor cannot locate without the state."""

    shard: Slice
    folder: Location

    def joinpath(self, *_: str) -> Location:
        return self.folder

    def marks(self) -> pa.Table:
        file = self.shard.shards[0].fingerprints
        assert file
        return stored_marks(self.shard.day, pq.ParquetFile(pa.BufferReader(self.shard.read(self, file))).read())


def _on_executors(
    search: Search, marks: DataFrame, shards: Sequence[_StoredShard], ranges: int
) -> Iterator[dict[Period, Findings]]:
    def dealt(tables: Iterable[pa.Table]) -> Iterator[pa.RecordBatch]:
        for number, own in (entry for table in tables for entry in search.dealt(table, ranges)):
            yield pa.record_batch({"range": pa.array([number], pa.int32()), "marks": packed(own)})

    def tables(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.Table]:
        return (unpacked(content) for batch in batches for content in batch["marks"])

    def stored(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        return dealt(own.marks() for batch in batches for at in batch["id"].to_pylist() for own in shards[at::tasks])

    def searched(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        yield pa.record_batch({"found": [pickle.dumps(search.searched(tables(batches)))]})

    tasks, columns = min(len(shards), ranges), "range int, marks binary"
    blocks = marks.mapInArrow(lambda batches: dealt(tables(batches)), columns)
    if shards:
        blocks = blocks.union(numbered_tasks(marks.sparkSession, tasks).mapInArrow(stored, columns))
    found = blocks.repartitionById(ranges, "range").mapInArrow(searched, "found binary").collect()
    return (pickle.loads(row.found) for row in found)
