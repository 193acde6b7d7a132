"""Puts together how the rows of a run's days are read: by Arrow alone if the spec has no SQL, and else with Spark."""

import pickle
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, cast

import pyarrow as pa

from freshrank.errors import InputError
from freshrank.history.clock import Clock
from freshrank.history.copies import TableCopy
from freshrank.logs.files import Wanted
from freshrank.logs.input_files import InputFiles
from freshrank.logs.logged_column import require_columns
from freshrank.logs.parts import Part, column_names
from freshrank.logs.times import needs_spark
from freshrank.periods import Period
from freshrank.records.column_origins import Origins
from freshrank.records.conversion import computed
from freshrank.records.fingerprints import LISTED
from freshrank.records.schema import WEIGHT, label_column
from freshrank.spec import Spec
from freshrank.spec.logs import DAY
from freshrank.spec.names import mentioned
from freshrank_jobs.extract.batches import QUERY, Logged
from freshrank_jobs.extract.engine import Engine, R
from freshrank_jobs.extract.inventory import Inventory, check_days, has_windows, require_rows, require_spec_columns
from freshrank_jobs.extract.joins import Joins
from freshrank_jobs.extract.reading import DAY as ROW_DAY
from freshrank_jobs.extract.reading import Reader, in_plain_types, runs, unpacked
from freshrank_jobs.extract.table_copies import TableFiles

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

    from freshrank_jobs.extract.shaping import Shaper


@dataclass(frozen=True)
class Days:
    """Some days of a spec's logs, whose files have been opened and whose columns have been checked."""

    spec: Spec
    input_files: InputFiles
    inventory: Inventory
    periods: Collection[Period]
    reader: Reader  # empty for a query
    joined: Sequence[TableFiles]
    copies: Sequence[Sequence[TableCopy]] = ()  # that were kept of each
    only: Collection[Period] | None = None  # the days that are kept of a log that holds many
    _cache: dict[str, Any] = field(default_factory=dict, init=False)

    @classmethod
    def open(cls, spec: Spec, input_files: InputFiles, inventory: Inventory, periods: Collection[Period]) -> "Days":
        logs = spec.logs
        joined = [TableFiles.open(spec, join, inventory, input_files, periods) for join in logs.joins]
        listings = {} if logs.sql else {day: input_files.logs[day] for day in sorted(periods, reverse=True)}
        days = cls(
            spec, input_files, inventory, periods, replace(inventory.reader(logs, listings), expand=logs.expand), joined
        )
        if not logs.sql:
            require_rows(days.reader, input_files.day, input_files.logs[input_files.day].path)
            added = list[str]()
            for join, (reader, _) in zip(logs.joins, joined, strict=True):
                require_columns([*days.reader.columns, *added], list(join.keys), days.where(input_files.day))
                added += reader.columns
            check_days(spec, days.reader, added, input_files.day, {day: days.where(day) for day in periods})
        return days

    def within(self, parts: Sequence[Part], days: Collection[Period]) -> "Days":
        """Of a log that holds many days, keep these parts and days."""
        reader = replace(self.reader, parts=parts, days=[self.input_files.day] * len(parts))
        return replace(self, reader=reader, only=days)

    def where(self, day: Period) -> str:
        """Describe where the columns come from, for use in error messages."""
        own = QUERY if self.spec.logs.sql else self.input_files.logs[day].path
        return own + " or the tables joined to it" * bool(self.joined)

    @property
    def needs_spark(self) -> bool:
        logs = self.spec.logs
        return bool(logs.sql or logs.derive or logs.where or self._outputs or needs_spark(logs))

    @cached_property
    def from_joins(self) -> set[str]:
        """Return the columns whose values may come from a joined table, or from a query's table that has no dates."""
        logs, files = self.spec.logs, self.input_files.logs[self.input_files.day]
        names = {name for reader, _ in self.joined for name in reader.columns} - set(column_names(self.reader.parts))
        if logs.query_keys and not (logs.tables and all(DAY in table.path for table in logs.tables.values())):
            logged = self.inventory.reader(logs, {self.input_files.day: files.only(files.files[:1])}).columns
            used = mentioned(each for name in self.spec.features.columns for each in logs.definition(name))
            names |= set(used) - {*logged, *logs.derive, *logs.derive.values()}
        for name, expression in self.spec.logs.derive.items():
            names |= {name} if names.intersection(mentioned([expression])) else set()
        return names

    def joins(self, engine: Engine) -> Joins | None:
        """Index the joined tables, once. If the days were `opened` for their first rows, that is only for those."""
        if self.joined and "joins" not in self._cache:
            spec, uses = self.spec, self.origins(lambda: engine.spark).uses
            days, kept = self.periods if spec.logs.by_day else self.only, self.copies or [()] * len(uses)
            timelines = [
                files.timeline(spec, at, uses[at], self.input_files, self.inventory, kept[at], days)
                for at, files in enumerate(self.joined)
            ]
            sample, ids = self.reader if self.reader.most_rows else None, spec.features.categorical
            self._cache["joins"] = Joins.of(spec.logs, Clock.of(spec), timelines, engine, ids, sample)
        return self._cache.get("joins")

    def joining_reader(self, engine: Engine) -> Reader:
        """Return the reader with the joins, unless they need a query's rows or a time that Spark computes."""
        joins = self.joins(engine)
        return (
            self.reader if not joins or self.spec.logs.sql or joins.needs_spark else replace(self.reader, joins=joins)
        )

    def shaper(self, engine: Engine) -> "Shaper":
        """Spark is imported only once it is needed, since that alone takes a second."""
        from freshrank_jobs.extract.frames import configure
        from freshrank_jobs.extract.shaping import Shaper

        spec, logs = self.spec, self.spec.logs
        configure(engine.spark, logs)
        joins = None if self.joining_reader(engine).joins else self.joins(engine)
        plain = [*spec.labels.values(), spec.weight, logs.time, *spec.breakdowns, *spec.newer_columns]
        plain += logs.query_keys if self.from_joins else ()
        plain += LISTED if logs.expand else ()
        plain += [key for join in logs.joins for key in join.keys]
        return Shaper(
            engine.spark, logs, joins, self._outputs, set(filter(None, plain)), self.where(self.input_files.day)
        )

    def origins(self, start_spark: Callable[[], "SparkSession"]) -> Origins:
        if "origins" not in self._cache:
            joined = [reader.columns for reader, _ in self.joined]
            self._cache["origins"] = Origins(self.spec, self.logged_columns(start_spark), joined)
        return cast("Origins", self._cache["origins"])

    def shaped(self, engine: Engine) -> "DataFrame":
        """Return what Spark computes for each row."""
        from freshrank_jobs.extract.queries import queried
        from freshrank_jobs.extract.shaping import united

        spec, logs, own_day = self.spec, self.spec.logs, self.input_files.day
        shaper, spark = self.shaper(engine), engine.spark
        if not logs.sql:
            return shaper.of_parts(self.joining_reader(engine), has_windows(spec))
        frames = []
        for day in sorted(self.periods, reverse=True):
            result = queried(spark, logs, self.inventory, self.input_files, day)
            present = [*result.columns, *(name for reader, _ in self.joined for name in reader.columns)]
            require_spec_columns(spec, present, shaper.where, spec.newer_columns * (day != own_day))
            frames.append(shaper.of_query(result, day))
        return united(frames)

    def logged_columns(self, start_spark: Callable[[], "SparkSession"]) -> list[str]:
        """List the columns that the rows have before any join."""
        if not self.spec.logs.sql:
            return self.reader.columns
        from freshrank_jobs.extract.queries import queried

        return queried(start_spark(), self.spec.logs, self.inventory, self.input_files, self.input_files.day).columns

    def map(
        self, engine: Engine, work: Callable[[int, Iterator[Logged]], R], only: Collection[int] | None = None
    ) -> list[R]:
        """Call `work` in each task, with the task's number and its shaped rows.

        Unless Spark shapes them, a task gets the same rows in the same order each time, and `only` some may be run.
        """
        reader, is_query = self.joining_reader(engine), bool(self.spec.logs.sql)
        if not self.needs_spark:
            tasks = [
                (at, self.reader.only(own)) for at, own in enumerate(reader.shares()) if only is None or at in only
            ]
            return engine.map(partial(_read, work, reader.joins), tasks, reader.size)
        from pyspark import TaskContext

        from freshrank_jobs.extract.frames import CANNOT_READ, translate_errors
        from freshrank_jobs.extract.shaping import in_packs

        def run(packs: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            task = TaskContext.get()
            assert task
            result = work(
                task.partitionId(),
                _completed(reader, is_query, (unpacked(pack) for batch in packs for pack in batch["rows"])),
            )
            yield pa.record_batch({"result": [pickle.dumps(result)]})

        with translate_errors(*CANNOT_READ):
            packs = in_packs(self.shaped(engine))
            return [pickle.loads(row.result) for row in packs.mapInArrow(run, "result binary").collect()]

    def sample(self, count: int, start_spark: Callable[[], "SparkSession"]) -> Iterator[Logged]:
        """Yield the first rows in this process. The days must have been `opened` for that many."""
        reader = self.joining_reader(engine := Engine(start_spark))
        if not self.needs_spark:
            return _read(lambda _, tables: tables, reader.joins, (0, reader))
        from freshrank_jobs.extract.frames import CANNOT_READ, translate_errors

        with translate_errors(*CANNOT_READ):
            frame = self.shaped(engine)
            rows = (frame.limit(count) if self.spec.logs.sql else frame).toArrow()
        return _completed(reader, bool(self.spec.logs.sql), [rows])

    @property
    def _outputs(self) -> dict[str, tuple[str, str]]:
        """Return the labels and the weight that are not simply logged columns."""
        sources = {label_column(name): (f"the label {name}", source) for name, source in self.spec.labels.items()}
        sources |= {WEIGHT: ("the weight", self.spec.weight)} if self.spec.weight else {}
        logged = {*self.reader.columns, *(name for reader, _ in self.joined for name in reader.columns)}
        return {computed(target): own for target, own in sources.items() if own[1] not in logged}


def _read(work: Callable[[int, Iterator[Logged]], R], joins: Joins | None, task: tuple[int, Reader]) -> R:
    number, reader = task[0], replace(task[1], joins=joins)
    tables = reader.read(range(len(reader.parts)))
    return work(number, ((reader.days[at], reader.parts[at], rows) for at, rows in tables))


def _completed(reader: Reader, is_query: bool, shaped: Iterable[pa.Table]) -> Iterator[Logged]:
    tables = map(in_plain_types, shaped)
    if not is_query:
        yield from ((reader.days[at], reader.parts[at], rows) for at, rows in reader.completed(tables))
        return
    for rows in tables:
        for start, stop in runs(rows[ROW_DAY].combine_chunks().dictionary_encode().indices.to_numpy()):
            yield rows[ROW_DAY][start].as_py(), None, rows.slice(start, stop - start)


def opened(spec: Spec, input_files: InputFiles, rows: int) -> Days:
    """Open enough of a day to read its first rows. A column is called missing only once all has been looked at."""
    day, listing = input_files.day, input_files.logs[input_files.day]
    files = listing.files[: None if spec.logs.sql else rows]
    try:
        return Days.open(
            spec, replace(input_files, logs={day: listing.only(files)}), Inventory(Wanted.of(spec, rows)), [day]
        )
    except InputError:
        days = Days.open(spec, input_files, Inventory(Wanted.of(spec)), [day])
        return replace(days, reader=replace(days.reader, most_rows=rows))
