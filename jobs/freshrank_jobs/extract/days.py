"""The days that a run reads: their opened files or their query, their joins and their expressions."""

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from typing import TYPE_CHECKING, Any, cast

from freshrank.errors import InputError
from freshrank.history.clock import Clock, TableCopy
from freshrank.logs.input_files import InputFiles
from freshrank.logs.parts import Part, Wanted, column_names
from freshrank.logs.times import needs_spark
from freshrank.logs.values import require_columns
from freshrank.periods import Period
from freshrank.records.interface import Origins
from freshrank.records.row_hashes import LISTED
from freshrank.records.schema import WEIGHT, label_column
from freshrank.spec import Spec
from freshrank.spec.common import mentioned
from freshrank.spec.logs import DAY
from freshrank.spec.sql import required_columns
from freshrank_jobs.extract.batches import QUERY, computed
from freshrank_jobs.extract.engine import R
from freshrank_jobs.extract.expressions import TIMESTAMP, Expressions, StartSpark, Step
from freshrank_jobs.extract.joins import Joins, TableFiles
from freshrank_jobs.extract.reader import Inventory, Logged, Reader

if TYPE_CHECKING:
    from freshrank_jobs.extract.queries import Query
    from freshrank_jobs.extract.spark_sql import Computed

log = logging.getLogger("freshrank")


@dataclass(frozen=True)
class Days:
    """Opened logs, from which tasks or this process get shaped rows.

    Spark is imported only where it is needed, since that alone takes a second.
    """

    spec: Spec
    input_files: InputFiles
    inventory: Inventory
    periods: Collection[Period]
    reader: Reader  # of the files alone. A query's has no parts.
    joined: Sequence[TableFiles]
    copies: Sequence[Sequence[TableCopy]] = ()  # that were kept of each
    only: Collection[Period] | None = None  # the days that are kept of a log that holds many
    _cache: dict[str, Any] = field(default_factory=dict, init=False)

    @classmethod
    def open(cls, spec: Spec, input_files: InputFiles, inventory: Inventory, periods: Collection[Period]) -> "Days":
        """Open the files, and check their columns."""
        logs = spec.logs
        joined = [TableFiles.open(spec, join, inventory, input_files, periods) for join in logs.joins]
        listings = {} if logs.sql else {day: input_files.logs[day] for day in sorted(periods, reverse=True)}
        reader = replace(inventory.reader(logs, listings), expand=logs.expand)
        days = cls(spec, input_files, inventory, periods, reader, joined)
        if listings and input_files.day not in reader.days:
            path = listings[input_files.day].path
            raise InputError(f"There are no logs for {input_files.day} in {path}. It is empty.")
        for day, pairs in groupby(zip(reader.days, reader.parts, strict=True), lambda pair: pair[0]):
            days._check_columns(day, column_names(parts := [part for _, part in pairs]))
            layouts = [set(part.sources) for part in parts]
            if lacking := ", ".join(sorted(set.union(*layouts) - set.intersection(*layouts))):
                log.warning("Some files of %s lack %s, which is read as missing there", days.where(day), lacking)
        return days

    def within(self, parts: Sequence[Part], days: Collection[Period]) -> "Days":
        """Of a log that holds many days, keep these parts and days."""
        reader = replace(self.reader, parts=parts, days=[self.input_files.day] * len(parts))
        return replace(self, reader=reader, only=days)

    def with_crosses(self, spec: Spec, input_files: InputFiles) -> "Days":
        """Crosses change nothing in how rows are read, so the joined tables need no new index."""
        days = replace(self, spec=spec, input_files=input_files)
        days._cache.update(self._cache)
        return days

    def where(self, day: Period) -> str:
        """Describe where the columns come from, for use in error messages."""
        source = QUERY if self.spec.logs.sql else self.input_files.logs[day].path
        return source + " or the tables joined to it" * bool(self.joined)

    def map(self, work: Callable[[int, Iterator[Logged]], R], only: Collection[int] | None = None) -> list[R]:
        """Call `work` in each task, with the task's number and its shaped rows.

        Unless Spark shapes them, a task gets the same rows in the same order each time, and `only` some may be run.
        For a query, `only` asks for any sample.
        """
        engine = self.inventory.engine
        if not self.spec.logs.sql:
            return self.shaping(engine.spark).map(engine, work, only)
        from freshrank_jobs.extract.spark_sql import map_computed

        days, is_sample = sorted(self.periods, reverse=True), only is not None
        return map_computed([self._computed(engine.spark, day, None, is_sample) for day in days], work)

    def sample(self, count: int, start_spark: StartSpark, reader: Reader | None = None) -> Iterator[Logged]:
        """Yield the first rows in this process. The days must have been `opened` for that many."""
        if self.spec.logs.sql:
            return self._computed(start_spark, self.input_files.day, reader, False).logged(count)
        return (reader or self.shaping(start_spark)).logged(start_spark)

    @property
    def needs_spark(self) -> bool:
        return bool(self.spec.logs.sql) or self.shaping(self.inventory.engine.spark).needs_spark

    @cached_property
    def expressions(self) -> Expressions:
        spec, logs = self.spec, self.spec.logs
        steps = [Step(computed(label_column(name)), f"the label {name}", text) for name, text in spec.labels.items()]
        steps += [Step(computed(WEIGHT), "the weight", spec.weight)] if spec.weight else []
        steps = [step for step in steps if not step.source.isidentifier()]
        steps += [Step(TIMESTAMP, "logs.time", logs.time)] if logs.time and needs_spark(logs) else []
        converted = filter(None, [*spec.labels.values(), spec.weight, logs.time, *spec.breakdowns, *spec.newer_columns])
        used = {*converted, *(LISTED if logs.expand else ())}
        return Expressions.of(logs, steps, used, self.where(self.input_files.day))

    @property
    def can_skip_days(self) -> bool:
        """Say whether a row's day is known without Spark, and no expression looks at the rows of other days."""
        logs = self.spec.logs
        is_logged = logs.time in set(column_names(self.reader.parts)) - set(logs.derive)
        return is_logged and not (needs_spark(logs) or self.expressions.see_other_rows)

    def shaping(self, start_spark: StartSpark) -> Reader:
        """Return the reader with the joins and the expressions. The joined tables are indexed once."""
        if "shaping" not in self._cache:
            spec, engine, reader = self.spec, self.inventory.engine, self.reader
            if self.joined:
                uses, kept = self.origins(start_spark).uses, self.copies or [()] * len(self.joined)
                days = self.periods if spec.logs.by_day else self.only
                timelines = [
                    files.timeline(spec, at, uses[at], self.input_files, self.inventory, kept[at], days)
                    for at, files in enumerate(self.joined)
                ]
                sample, ids = reader if reader.most_rows and reader.parts else None, spec.features.categorical
                reader = replace(reader, joins=Joins.of(spec.logs, Clock.of(spec), timelines, engine, ids, sample))
            self._cache["shaping"] = reader.evaluating(self.expressions, engine)
        return cast(Reader, self._cache["shaping"])

    def query(self, start_spark: StartSpark, day: Period) -> "Query":
        from freshrank_jobs.extract.queries import Query

        if day not in self._cache:
            self._cache[day] = Query.open(start_spark(), self.spec.logs, self.inventory, self.input_files, day)
            self._check_columns(day, self._cache[day].result.columns)
        return cast("Query", self._cache[day])

    def logged_columns(self, start_spark: StartSpark) -> list[str]:
        """List the columns that the rows have before any join."""
        result = self.query(start_spark, self.input_files.day).result.columns if self.spec.logs.sql else []
        return [*result, *self.reader.columns]

    def origins(self, start_spark: StartSpark) -> Origins:
        return Origins(self.spec, self.logged_columns(start_spark), [reader.columns for reader, _ in self.joined])

    @cached_property
    def from_joins(self) -> set[str]:
        """Return the columns whose values may come from a joined table, or from a query's table that has no dates."""
        logs, files = self.spec.logs, self.input_files.logs[self.input_files.day]
        names = {name for reader, _ in self.joined for name in reader.columns} - set(column_names(self.reader.parts))
        if logs.query_keys and not (logs.tables and all(DAY in table.path for table in logs.tables.values())):
            logged = self.inventory.reader(logs, {self.input_files.day: files.only(files.files[:1])}).columns
            used = mentioned(text for name in self.spec.features.columns for text in logs.definition(name))
            names |= set(used) - {*logged, *logs.derive, *logs.derive.values()}
        for name, expression in logs.derive.items():
            names |= {name} if names.intersection(mentioned([expression])) else set()
        return names

    @property
    def used(self) -> set[str]:
        """Return the columns that are needed after the query. Many words of an expression will be none."""
        rest = self.spec.model_copy(update={"logs": self.spec.logs.model_copy(update={"sql": None})})
        return {*rest.mentioned_columns, *self.spec.logs.query_keys}

    def _computed(self, start_spark: StartSpark, day: Period, reader: Reader | None, is_sample: bool) -> "Computed":
        from freshrank_jobs.extract.unreadable_rows import with_unreadable_rows

        query = self.query(start_spark, day)
        reader = query.typed(reader or self.shaping(start_spark))
        if reader.needs_spark or is_sample:
            needed = [*self.expressions.names, *(reader.joins.inputs if reader.joins else ())]
            query = query.carrying(needed if reader.needs_spark else [], is_sample)
        return query.computed(query.result if is_sample else with_unreadable_rows(query), self.used, reader)

    def _check_columns(self, day: Period, logged: list[str]) -> None:
        """Refuse a spec that names a column which the day lacks. Features may be newer than the earlier days."""
        spec, logs, where = self.spec, self.spec.logs, self.where(day)
        require_columns(logged, [logs.expand.shown, logs.expand.clicked] if logs.expand else [], where)
        present = [*logged, *self.reader.only([]).columns]
        for join, (reader, _) in zip(logs.joins, self.joined, strict=True):
            require_columns(present, list(join.keys) if day == self.input_files.day else [], where)
            present += reader.columns
        present += logs.derive
        sources = {*spec.labels.values(), spec.weight or "", logs.where or "", *logs.derive.values()} - {"", *present}
        operands = [name for source in sorted(sources) for name in required_columns(source)]
        optional = spec.newer_columns if day != self.input_files.day else []
        names = [logs.time, *spec.breakdowns, *spec.newer_columns, *operands]
        require_columns(present, [name for name in names if name and name not in optional], where)
        if lacking := sorted(set(optional) - set(present)):
            log.warning("The logs of %s lack %s, which is read as missing there", day, ", ".join(lacking))


def opened(spec: Spec, input_files: InputFiles, rows: int) -> Days:
    """Open enough of a day to read its first rows. A column is called missing only once all has been looked at."""
    day, listing = input_files.day, input_files.logs[input_files.day]
    first_files = replace(input_files, logs={day: listing.only(listing.files[: None if spec.logs.sql else rows])})
    try:
        return Days.open(spec, first_files, Inventory(Wanted.of(spec, rows)), [day])
    except InputError:
        days = Days.open(spec, input_files, Inventory(Wanted.of(spec)), [day])
        return replace(days, reader=replace(days.reader, most_rows=rows))
