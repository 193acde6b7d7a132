"""The prepared rows of the periods that a job reads, as one DataFrame."""

import logging
from collections.abc import Iterable
from functools import partial, reduce

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sql

from freshrank.periods import Period
from freshrank.spec import Spec
from freshrank.window import Delivery
from freshrank_jobs.stages.extract import reading
from freshrank_jobs.stages.extract.columns import TIME, day_of, prepare
from freshrank_jobs.stages.extract.direct import Direct, direct_columns
from freshrank_jobs.stages.extract.frames import no_text
from freshrank_jobs.stages.extract.shaping import Shaper
from freshrank_jobs.stages.extract.survey import DAY

log = logging.getLogger("freshrank")


def read_days(
    spark: SparkSession, spec: Spec, delivery: Delivery, days: Iterable[Period], whole: bool = False
) -> tuple[DataFrame, dict[Period, Direct]]:
    """Also gives each day's columns that are left for tasks to read, which are none if the rows are wanted `whole`."""
    logs, shaper = spec.logs, Shaper(spark, spec)
    in_file_order = logs.by_day and not (logs.sql or logs.expand) and all(map(reading.keeps_order, delivery.joins))
    frames, direct = [], dict[Period, Direct]()
    for day in sorted(days, reverse=True):
        listing = delivery.logs[day]
        frame = shaper.read(day, listing, delivery.tables[day])
        if in_file_order and not whole and reading.kind_of(logs, listing) == "parquet":
            found = direct_columns(frame, listing.files, spec.features)
            direct[day] = {name: kind for name, kind in found.items() if name not in logs.derive}
        frame = shaper.shape(frame, listing)
        # A column may have been added since. One that the run's own day lacks is more likely a mistake.
        optional = [*spec.features.columns, *spec.segments] if day != delivery.day else []
        if lacking := sorted(set(optional) - set(frame.columns)):
            log.warning("The logs of %s lack %s, which is read as missing there", day, ", ".join(lacking))
            frame = frame.withColumns(dict.fromkeys(lacking, no_text()))
        prepared = prepare(frame, spec, shaper.where(listing), left_out=direct.get(day, ()))
        frames.append(prepared.withColumn(DAY, sql.lit(day) if logs.by_day else day_of(sql.col(TIME))))
    return reduce(partial(DataFrame.unionByName, allowMissingColumns=True), frames), direct
