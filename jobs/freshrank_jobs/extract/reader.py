"""Reads and shapes a task's rows: its parts of files, then the lists of items, the joins and the expressions."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import groupby
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from freshrank.errors import FreshrankError
from freshrank.logs.arrays import FAULT, LINE, POSITION, faults_of, mask, share_of_a_read, whole, with_columns
from freshrank.logs.formats import parts_of
from freshrank.logs.listing import Listing
from freshrank.logs.parts import Part, Wanted, column_names
from freshrank.logs.rejections import Reason, Rejection
from freshrank.logs.values import as_joined_ids, conformed, plain, settled, split_ids
from freshrank.periods import Period
from freshrank.spec.common import LIST_ITEMS
from freshrank.spec.logs import Expand, Table
from freshrank.storage.location import Remote
from freshrank_jobs.extract.engine import Engine, R, shares
from freshrank_jobs.extract.expressions import Expressions, Path, StartSpark, Tally, field_of, in_types, tally

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

    from freshrank_jobs.extract.joins import Joins
    from freshrank_jobs.extract.spark_sql import Computed

# Spark knows a row by its part's number and its position, in one integer. Some of a query's rows are from no part.
ADDRESS, PART_SHIFT, NOWHERE = "__address", 42, 1 << 62
BOOKKEEPING = (POSITION, FAULT, LINE)
TASKS, LEAST_TASK_BYTES, MOST_TASK_BYTES = 32, 8 << 20, 256 << 20
# Opening a Parquet file takes as long as reading so much.
FOOTER_BYTES = 4 << 10
# Some rows, with the period that they were read for and their part. A query's rows have no part.
Logged = tuple[Period, Part | None, pa.Table]
# The numbers of each task's parts.
Tasks = Sequence[Sequence[int]]
MADE = pa.schema({"item": pa.string(), "position": pa.int32(), "clicked": pa.bool_()})


@dataclass(frozen=True)
class Reader:
    """Parts of files, and the steps that shape their rows. `read` does one task's work, and `map` runs the tasks."""

    parts: Sequence[Part]
    days: Sequence[Period]  # the period of each part, or the run's own for a log that holds many
    expand: Expand | None = None
    most_rows: int | None = None  # of each task
    joins: "Joins | None" = None
    expressions: Expressions | None = None

    @property
    def columns(self) -> list[str]:
        """List the columns that the rows have before any join, used or not."""
        return [*column_names(self.parts), *(MADE.names if self.expand else ())]

    @cached_property
    def schema(self) -> pa.Schema:
        """Give each used column of the files the one type that it has in SQL."""
        layouts = {id(part.sources): part.sources for part in self.parts}.values()
        names = dict.fromkeys(name for layout in layouts for name in layout)
        return pa.schema((n, settled(layout[n].type for layout in layouts if n in layout)) for n in names)

    def shaped_schema(self, logged: pa.Schema) -> pa.Schema:
        added = [*(MADE if self.expand else ()), *(self.joins.columns if self.joins else ())]
        return pa.schema({field.name: plain(field.type) for field in (*logged, *added)})

    @property
    def needs_spark(self) -> bool:
        return bool((self.expressions and not self.expressions.are_plain) or (self.joins and self.joins.needs_spark))

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts) + (self.joins.size if self.joins else 0)

    def read(
        self, numbers: Iterable[int] | None = None, columns: Sequence[str] | None = None
    ) -> Iterator[tuple[int, pa.Table]]:
        """Yield the rows of these parts, with the part's number. By default, all used columns of all parts are read."""
        left, reader = self.most_rows or float("inf"), self
        if columns is not None:
            is_joined = self.joins and not set(columns).isdisjoint(self.joins.columns.names)
            reader = replace(self, joins=self.joins if is_joined else None, expressions=None)
        inputs = [self.expand.shown, self.expand.clicked] if self.expand else []
        inputs += reader.joins.inputs if reader.joins else []
        for number in range(len(self.parts)) if numbers is None else numbers:
            tables = self.parts[number].read([*(self.parts[number].sources if columns is None else columns), *inputs])
            for rows in reader.shaped(tables, self.days[number]):
                yield number, rows.slice(0, int(min(left, len(rows))))
                if (left := left - len(rows)) <= 0:
                    return

    def shaped(self, tables: Iterable[pa.Table], day: Period) -> Iterator[pa.Table]:
        """Expand the rows' lists, join the tables, and evaluate the expressions unless Spark has to."""
        expand, joins, expressions = self.expand, self.joins, self.expressions
        tables = (piece for rows in tables for piece in _expanded_in_pieces(rows, expand)) if expand else tables
        tables = (piece for rows in tables for piece in joins.apply(rows, day)) if joins else tables
        is_plain = expressions and expressions.steps and not self.needs_spark
        return map(expressions.added, tables) if expressions and is_plain else iter(tables)

    def evaluating(self, expressions: Expressions, engine: Engine) -> "Reader":
        """Return a reader that adds the expressions' results. A text column whose type is open is read to decide it."""
        schema, logs = self.shaped_schema(self.schema), expressions.logs

        def count(path: Path) -> Tally:
            def work(_: int, reader: Reader) -> Tally:
                column = pa.schema([schema.field(path[0])])
                tables = (in_types(rows, column, logs.timezone) for _, rows in reader.read(columns=column.names))
                return tally((field_of(table[path[0]], path) for table in tables), logs.decimal)

            return sum(self.in_tasks(engine, work), np.zeros(4, np.int64))

        return replace(self, expressions=expressions.on(schema, count if self.parts else None))

    def only(self, numbers: Sequence[int]) -> "Reader":
        return replace(self, parts=[self.parts[at] for at in numbers], days=[self.days[at] for at in numbers])

    def shares(self, tasks: int = TASKS) -> Tasks:
        """Group the parts' numbers into tasks. The groups, and so the shards, are the same on every cluster."""
        sizes = [part.size + 1 for part in self.parts]
        most = np.inf if self.most_rows else np.clip(sum(sizes) / tasks, LEAST_TASK_BYTES, MOST_TASK_BYTES)
        return shares(range(len(sizes)), sizes, most)

    def map(
        self, engine: Engine, work: Callable[[int, Iterator[Logged]], R], only: Collection[int] | None = None
    ) -> list[R]:
        """Call `work` in each task, or `only` in some, with the task's number and its rows."""
        if not self.needs_spark:
            return self.in_tasks(engine, lambda number, reader: work(number, reader.logged()), only)
        from freshrank_jobs.extract.spark_sql import map_computed

        numbers = [at for number, parts in enumerate(self.shares()) if only is None or number in only for at in parts]
        return map_computed(self.only(numbers)._computed(engine.spark()), work)

    def logged(self, start_spark: StartSpark | None = None) -> Iterator[Logged]:
        """Yield all rows in this process."""
        if self.needs_spark and start_spark:
            return (logged for computed in self._computed(start_spark()) for logged in computed.logged())
        return ((self.days[number], self.parts[number], rows) for number, rows in self.read())

    def beside(
        self, tables: Iterator[pa.Table], columns: Sequence[str] | None = None
    ) -> Iterator[tuple[int, pa.Table, pa.Table]]:
        """Yield a part's number, its rows that Spark has computed something for, and what that is.

        Spark's rows come in the order of their addresses, so each part is read once. One may come twice, or not at all.
        """
        held = next(tables, None)
        while held and (first := held[ADDRESS][0].as_py()) != NOWHERE:
            for number, logged in self.read([first >> PART_SHIFT], columns):
                addresses = logged[POSITION].to_numpy() | number << PART_SHIFT
                while held and held[ADDRESS][-1].as_py() <= addresses[-1] and (more := next(tables, None)):
                    held = pa.concat_tables([held, more])
                wanted = held[ADDRESS].to_numpy()
                at = np.searchsorted(addresses, wanted := wanted[: np.searchsorted(wanted, addresses[-1], "right")])
                if not np.array_equal(addresses[at], wanted):
                    break
                if len(at):
                    is_unbroken = (np.diff(at) == 1).all()
                    yield number, logged.slice(at[0], len(at)) if is_unbroken else logged.take(at), held[: len(at)]
                if not (held := held[len(at) :]):
                    return
            if held[ADDRESS][0].as_py() >> PART_SHIFT == first >> PART_SHIFT:
                file = self.parts[first >> PART_SHIFT].file.location
                raise FreshrankError(f"{file} changed while it was read. Run again once it is complete.")
        while held:
            yield -1, pa.table({name: pa.nulls(len(held)) for name in columns or ()}), held
            held = next(tables, None)

    def in_tasks(
        self, engine: Engine, work: Callable[[int, "Reader"], R], only: Collection[int] | None = None
    ) -> list[R]:
        """Each task gets its own parts, and all share what else the reader has."""
        tasks = [(at, self.only(parts)) for at, parts in enumerate(self.shares()) if only is None or at in only]
        items, shared = [(at, task.parts, task.days) for at, task in tasks], self.only([])
        return engine.map(lambda item: work(item[0], replace(shared, parts=item[1], days=item[2])), items, self.size)

    def _computed(self, spark: "SparkSession") -> list["Computed"]:
        """A window sees the rows of one period, whichever others happen to be read with it. So does a join."""
        from freshrank_jobs.extract.spark_sql import Computed

        by_period = (self.expressions and self.expressions.see_other_rows) or (self.joins and self.joins.needs_spark)
        groups = groupby(range(len(self.days)), lambda at: by_period and self.days[at])
        return [Computed.of(spark, self.only(list(numbers))) for _, numbers in groups]


@dataclass(frozen=True)
class Inventory:
    """Opens files, on the executors if there is much to read."""

    wanted: Wanted
    engine: Engine = field(default_factory=Engine)

    def reader(self, table: Table, listings: Mapping[Period, Listing]) -> Reader:
        singles = [(day, listing.only([file])) for day, listing in listings.items() for file in listing.files]
        size = sum(self._cost(one) for _, one in singles)
        opened = self.engine.map_files(partial(_parts, table, self.wanted), [one for _, one in singles], size)
        pairs = [(day, part) for (day, _), parts in zip(singles, opened, strict=True) for part in parts]
        return Reader([part for _, part in pairs], [day for day, _ in pairs], most_rows=self.wanted.rows)

    def _cost(self, listing: Listing) -> int:
        """Text is read in full. Footers on a server are mostly waited for, which the driver's threads do as well."""
        if not (listing.table or listing.files[0].name.endswith(".parquet")):
            return listing.size
        return FOOTER_BYTES if self.engine.has_executors or not isinstance(listing.files[0], Remote) else 0


def with_computed(logged: pa.Table, computed: pa.Table) -> pa.Table:
    columns = {name: computed[name] for name in computed.column_names if name != ADDRESS}
    if FAULT in logged.column_names:  # Spark may not have seen the column that is at fault.
        columns[FAULT] = pc.coalesce(logged[FAULT], columns[FAULT])
    return with_columns(logged, columns)


def in_plain_types(rows: pa.Table) -> pa.Table:
    return pa.table({f.name: conformed(whole(rows[f.name]), plain(f.type)) for f in rows.schema})


def _parts(table: Table, wanted: Wanted, listing: Listing) -> list[Part]:
    return parts_of(table, listing, listing.files[0], wanted)


def _expanded_in_pieces(rows: pa.Table, expand: Expand) -> Iterator[pa.Table]:
    """Expand as many requests at a time as give a table of the usual size."""
    start, count = 0, 100
    rows = rows if POSITION in rows.column_names else rows.append_column(POSITION, pa.repeat(0, len(rows)))
    while start < len(rows):
        yield (piece := expanded(rows.slice(start, count), expand, rows.column_names))
        start, count = start + count, max(int(count / share_of_a_read(piece)), 1)


def expanded(rows: pa.Table, expand: Expand, kept: list[str]) -> pa.Table:
    """Make a row of each item that a request showed, with the columns in `kept` and those of MADE.

    A request that is unusable stays one row, with its reason.
    """
    shown, problems = as_joined_ids(rows[expand.shown].combine_chunks(), expand.shown, expand.separator)
    clicked, more = as_joined_ids(rows[expand.clicked].combine_chunks(), expand.clicked, expand.separator)
    (items, owners), (clicks, clickers) = split_ids(shown, expand.separator), split_ids(clicked, expand.separator)
    codes = pc.dictionary_encode(pa.concat_arrays([items, clicks])).indices.to_numpy()
    pairs, clicked_pairs = np.split(np.append(owners, clickers) << 32 | codes, [len(items)])
    was_clicked = mask(pc.is_in(pairs, pa.array(clicked_pairs)))
    strays = ~np.isin(clicked_pairs, pairs[was_clicked])
    counts = np.bincount(owners, minlength=len(rows))
    problems += [
        *more,
        (counts == 0, Rejection(Reason.EMPTY_LIST, expand.shown)),
        (counts > LIST_ITEMS, Rejection(Reason.LIST_TOO_LONG, expand.shown, LIST_ITEMS)),
        (np.bincount(clickers[strays], minlength=len(rows)) > 0, Rejection(Reason.STRAY_CLICK, expand.clicked)),
    ]
    faults = faults_of(rows, problems)
    sound = mask(faults.is_null())
    request = np.repeat(np.arange(len(rows)), repeats := np.where(sound, counts, 1))
    at = np.arange(len(request)) - (np.cumsum(repeats) - repeats)[request]
    unusable = ~sound[request]
    item = pa.array((np.cumsum(counts) - counts)[request] + at, mask=unusable)
    made = [items.take(item), pa.array(at.astype(np.int32) + 1, mask=unusable), pa.array(was_clicked).take(item)]
    marks = {FAULT: faults.take(request), POSITION: pa.array(rows[POSITION].to_numpy()[request] * LIST_ITEMS + at)}
    repeated = rows.select([name for name in kept if name in rows.column_names]).take(request)
    return with_columns(repeated, dict(zip(MADE.names, made, strict=True)) | marks)
