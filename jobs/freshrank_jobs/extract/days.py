"""Reads and prepares the rows of several periods as one DataFrame."""

import logging
from collections.abc import Iterable
from functools import partial, reduce

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sql

from freshrank.logs.input_files import InputFiles
from freshrank.periods import Period
from freshrank.records.schema import Schema
from freshrank.spec import Spec
from freshrank_jobs.extract import reading
from freshrank_jobs.extract.columns import TIME, day_of, prepare
from freshrank_jobs.extract.direct import Direct, direct_columns
from freshrank_jobs.extract.frames import no_text
from freshrank_jobs.extract.shaping import Shaper
from freshrank_jobs.extract.survey import DAY

log = logging.getLogger("freshrank")


def read_days(
    spark: SparkSession, spec: Spec, input_files: InputFiles, days: Iterable[Period], whole: bool = False
) -> tuple[DataFrame, dict[Period, Direct]]:
    """Return the rows, and for each day the columns left for tasks to read with Arrow. `whole` leaves them none."""
    logs, shaper = spec.logs, Shaper(spark, spec)
    in_file_order = logs.by_day and not (logs.sql or logs.expand) and all(map(reading.keeps_order, input_files.joins))
    frames, direct = [], dict[Period, Direct]()
    for day in sorted(days, reverse=True):
        listing = input_files.logs[day]
        frame = shaper.read(day, listing, input_files.tables[day])
        if in_file_order and not whole and reading.kind_of(logs, listing) == "parquet":
            found = direct_columns(frame, listing.files, Schema.of(spec))
            direct[day] = {name: kind for name, kind in found.items() if name not in logs.derive}
        frame = shaper.shape(frame, listing)
        # A column may have been added since. One that the run's own day lacks is more likely a mistake.
        optional = [*spec.features.columns, *spec.segments] if day != input_files.day else []
        if lacking := sorted(set(optional) - set(frame.columns)):
            log.warning("The logs of %s lack %s, which is read as missing there", day, ", ".join(lacking))
            frame = frame.withColumns(dict.fromkeys(lacking, no_text()))
        prepared = prepare(frame, spec, shaper.where(listing), left_out=direct.get(day, ()))
        frames.append(prepared.withColumn(DAY, sql.lit(day) if logs.by_day else day_of(sql.col(TIME))))
    return reduce(partial(DataFrame.unionByName, allowMissingColumns=True), frames), direct
