"""Puts together how the rows of a run's days are read: by Arrow alone if the spec has no SQL, and else with Spark."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import pyarrow as pa

from freshrank.logs.input_files import InputFiles
from freshrank.logs.parts import column_names
from freshrank.logs.sources import days_on_disk, list_snapshots
from freshrank.logs.times import needs_spark
from freshrank.periods import Period, periods_between
from freshrank.records.conversion import computed
from freshrank.records.schema import WEIGHT, label_column
from freshrank.spec import Spec
from freshrank.spec.logs import DAY, Join
from freshrank.spec.names import mentioned
from freshrank_jobs.extract.batches import QUERY, Batcher
from freshrank_jobs.extract.inventory import Inventory, check_days, has_windows, require_rows, require_spec_columns
from freshrank_jobs.extract.reading import Reader, packed

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession


@dataclass(frozen=True)
class Days:
    """Some days of a spec's logs, whose files have been opened and whose columns have been checked."""

    spec: Spec
    input_files: InputFiles
    inventory: Inventory
    periods: Collection[Period]
    reader: Reader  # empty for a query
    joined: Sequence[
        tuple[Reader, Mapping[Period, str]]
    ]  # each joined table, and the path of each day's snapshot of it

    @classmethod
    def open(cls, spec: Spec, input_files: InputFiles, inventory: Inventory, periods: Collection[Period]) -> "Days":
        logs, whole = spec.logs, replace(inventory, wanted=replace(inventory.wanted, rows=None))
        joined = []
        for join in logs.joins:
            listings = list_snapshots(join, periods if logs.by_day else _with_snapshots(join, input_files.day))
            reader = whole.reader(join, {listing.path: listing for listing in listings.values()})
            joined.append((reader, {day: listing.path for day, listing in listings.items()}))
        listings = {} if logs.sql else {day: input_files.logs[day] for day in sorted(periods, reverse=True)}
        days = cls(
            spec, input_files, inventory, periods, replace(inventory.reader(logs, listings), expand=logs.expand), joined
        )
        if not logs.sql:
            require_rows(days.reader, input_files.day, input_files.logs[input_files.day].path)
            added = [name for reader, _ in joined for name in reader.columns]
            check_days(spec, days.reader, added, input_files.day, {day: days.where(day) for day in periods})
        return days

    def where(self, day: Period) -> str:
        """Describe where the columns come from, for use in error messages."""
        own = QUERY if self.spec.logs.sql else self.input_files.logs[day].path
        return own + " or the tables joined to it" * bool(self.joined)

    @property
    def needs_spark(self) -> bool:
        logs = self.spec.logs
        return bool(logs.sql or logs.joins or logs.derive or logs.where or self._outputs or needs_spark(logs))

    @property
    def from_joins(self) -> set[str]:
        """Return the columns whose values may come from a joined table."""
        names = {name for reader, _ in self.joined for name in reader.columns} - set(column_names(self.reader.parts))
        for name, expression in self.spec.logs.derive.items():
            names |= {name} if names.intersection(mentioned([expression])) else set()
        return names

    def batcher(self, least_tasks: int, only: Collection[Period] | None = None) -> Batcher:
        tasks = [] if self.needs_spark else self.reader.tasks(least_tasks)
        return Batcher(self.spec, self.reader, self.where(self.input_files.day), tasks, only)

    def shaped(self, start_spark: Callable[[], "SparkSession"]) -> "DataFrame":
        """Return what Spark computes for each row. Spark is imported only here, since that alone takes a second."""
        from freshrank_jobs.extract.frames import configure
        from freshrank_jobs.extract.joins import Lookup
        from freshrank_jobs.extract.queries import queried
        from freshrank_jobs.extract.shaping import Shaper, united

        spec, logs, own_day = self.spec, self.spec.logs, self.input_files.day
        configure(spark := start_spark(), logs)
        lookups = [Lookup(join, *own) for join, own in zip(logs.joins, self.joined, strict=True)]
        plain = [*spec.labels.values(), spec.weight, logs.time, spec.group, *spec.segments, *spec.features.columns]
        shaper = Shaper(spark, logs, lookups, self._outputs, set(filter(None, plain)), self.where(own_day))
        if not logs.sql:
            return shaper.of_parts(self.reader, has_windows(spec))
        frames = []
        for day in sorted(self.periods, reverse=True):
            result = queried(spark, logs, self.inventory, self.input_files, day)
            present = [*result.columns, *(name for reader, _ in self.joined for name in reader.columns)]
            require_spec_columns(
                spec, present, shaper.where, [*spec.features.columns, *spec.segments] * (day != own_day)
            )
            frames.append(shaper.of_query(result, day))
        return united(frames)

    def first_rows(self, count: int, start_spark: Callable[[], "SparkSession"]) -> pa.RecordBatch:
        """Return what the batcher needs to read the first rows in this process."""
        if not self.needs_spark:
            return pa.record_batch({"id": [0]})
        from freshrank_jobs.extract.frames import CANNOT_READ, translate_errors

        with translate_errors(*CANNOT_READ):
            frame = self.shaped(start_spark)
            rows = (frame.limit(count) if self.spec.logs.sql else frame).toArrow()
        return pa.record_batch({"rows": [packed(rows)]})

    @property
    def _outputs(self) -> dict[str, tuple[str, str]]:
        """Return the labels and the weight that are not simply logged columns."""
        sources = {label_column(name): (f"the label {name}", source) for name, source in self.spec.labels.items()}
        sources |= {WEIGHT: ("the weight", self.spec.weight)} if self.spec.weight else {}
        logged = set(self.reader.columns)
        return {computed(target): own for target, own in sources.items() if own[1] not in logged}


def _with_snapshots(join: Join, last: Period) -> list[Period]:
    """List the days that a log which holds many may have a snapshot for, and one before those."""
    first = min([last, *(period[:10] for period in days_on_disk(join))])
    return ["1900-01-01", *periods_between(first, last, hourly=False)] if DAY in join.path else [last]
