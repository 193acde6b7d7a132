"""Runs the spec's SQL on small samples of the logs that the caller has altered."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from freshrank.data_checks.joins import HINDSIGHT
from freshrank.logs.files import FAULT, LINE, Wanted
from freshrank.logs.input_files import InputFiles
from freshrank.records.conversion import concatenated
from freshrank.spec import Spec
from freshrank_jobs.extract.days import Days, opened
from freshrank_jobs.extract.engine import Engine
from freshrank_jobs.extract.inventory import Inventory
from freshrank_jobs.extract.reading import BOOKKEEPING, Reader, in_plain_types

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

    from freshrank_jobs.extract.shaping import Shaper

_TRIAL, _ROW = "__trial", "__row"


def label_in_trial(name: str) -> str:
    return f"__label_{name}"


@dataclass(frozen=True)
class Trials:
    spec: Spec
    input_files: InputFiles
    start_spark: Callable[[], "SparkSession"]
    count: int  # of the rows in a sample

    @cached_property
    def columns(self) -> list[str]:
        """List the columns that expressions can use."""
        joined = (name for reader, _ in self._days.joined for name in reader.columns)
        return [*self._days.logged_columns(self.start_spark), *joined]

    @cached_property
    def logged_columns(self) -> list[str]:
        """List the columns of the files that the query calls `logs`."""
        return self._logged.columns if self.spec.logs.sql and self.spec.logs.path else []

    @cached_property
    def logged_rows(self) -> pa.Table:
        return _sample([rows for _, rows in self._logged.read(range(len(self._logged.parts)))])

    @cached_property
    def rows_before_expressions(self) -> pa.Table:
        """Return the first rows after the query and the joins, numbered."""
        days, logs = self._days, self.spec.logs
        shaper = replace(
            self._shaper,
            logs=logs.model_copy(update={"derive": {}, "where": None}),
            outputs={},
            used=self.spec.mentioned_columns,
        )
        if logs.sql:
            tables = [shaper.of_query(self._queried(), self.input_files.day).limit(self.count).toArrow()]
        else:
            shaped = in_plain_types(
                shaper.of_parts(reader := days.joining_reader(Engine(self.start_spark)), False).toArrow()
            )
            tables = [rows for _, rows in reader.completed([shaped])]
        return (rows := _sample(tables)).append_column(_ROW, pa.array(np.arange(len(rows))))

    def through_expressions(self, samples: Sequence[pa.Table]) -> list[pa.Table]:
        return self._results(replace(self._shaper, joins=None), list(map(self._frame, samples)))

    def through_query(self, samples: Sequence[pa.Table]) -> list[pa.Table]:
        return self._results(self._shaper, [self._queried(self._frame(rows).drop(FAULT, LINE)) for rows in samples])

    def _results(self, shaper: "Shaper", frames: list["DataFrame"]) -> list[pa.Table]:
        from pyspark.sql import functions as sql

        from freshrank_jobs.extract.shaping import united

        shaped = (shaper.of_query(frame, self.input_files.day) for frame in frames)
        rows = united([frame.withColumn(_TRIAL, sql.lit(at)) for at, frame in enumerate(shaped)]).toArrow()
        return [_sample([rows.filter(pc.equal(rows[_TRIAL], at)).drop_columns(_TRIAL)]) for at in range(len(frames))]

    def _frame(self, rows: pa.Table) -> "DataFrame":
        from pyspark.sql import functions as sql

        from freshrank_jobs.extract.frames import frame_of_rows

        frame = frame_of_rows(self.start_spark(), rows, rows.column_names, self.spec.logs)
        return frame.withColumn(LINE, sql.lit(None).cast("string"))

    def _queried(self, main: "DataFrame | None" = None) -> "DataFrame":
        from freshrank_jobs.extract.queries import queried

        files = self.input_files
        return queried(self._shaper.spark, self.spec.logs, self._days.inventory, files, files.day, main)

    @cached_property
    def _days(self) -> Days:
        return opened(self.spec, self.input_files, self.count)

    @cached_property
    def _logged(self) -> Reader:
        day, inventory = self.input_files.day, Inventory(replace(Wanted.of(self.spec, self.count), every=True))
        listing = self.input_files.logs[day]
        return inventory.reader(self.spec.logs, {day: listing.only(listing.files[:1])})

    @cached_property
    def _shaper(self) -> "Shaper":
        shaper = self._days.shaper(Engine(self.start_spark))
        labels = {label_in_trial(name): (f"the label {name}", source) for name, source in self.spec.labels.items()}
        return replace(shaper, outputs=labels, used={*shaper.used, _ROW})


def _sample(tables: list[pa.Table]) -> pa.Table:
    rows = concatenated(tables) if tables else pa.table({})
    return rows.select(
        [name for name in rows.column_names if name not in BOOKKEEPING and not name.startswith(HINDSIGHT)]
    )
