"""A first pass over the logs: what each day holds, and where to cut it. The result grows with days, not rows."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from datetime import date

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql

from freshrank.storage import Document
from freshrank_jobs.stages.extract.columns import REJECTED, TIME
from freshrank_jobs.stages.extract.reading import BLOCK, FILE, POSITION

DAY = "__day"
SAMPLED_PLACES = 512
MIN_SLICE_ROWS = 100
MAX_SLICES = 20

# Time, then file order.
Place = tuple[int, str, int, int]


def place() -> Column:
    return sql.struct(TIME, FILE, BLOCK, POSITION)


def shuffle_key() -> Column:
    """Random, yet the same whenever the same files are read."""
    return sql.xxhash64(TIME, FILE, BLOCK, POSITION)


class Boundaries(Document):
    """Where each slice of a day but the first begins. Stored once, so that later revisions are cut alike."""

    starts: list[Place]


@dataclass
class DaySurvey:
    kept: int = 0
    rejected: Counter[str] = field(default_factory=Counter)
    content: int = 0  # a digest of the rows that does not depend on their order
    places: list[Place] = field(default_factory=list)

    @property
    def rows(self) -> int:
        return self.kept + self.rejected.total()

    def boundaries(self) -> Boundaries:
        # A small day is one slice, or a holdout of a few days would be a few hundred files.
        count = 1 if self.kept < 10 * MIN_SLICE_ROWS else min(self.kept // MIN_SLICE_ROWS, MAX_SLICES)
        places = sorted(self.places)
        return Boundaries(starts=[places[len(places) * at // count] for at in range(1, count)])


def survey(rows: DataFrame) -> dict[date | None, DaySurvey]:
    """Rows that belong to no day are under None."""
    values = [name for name in rows.columns if name not in (FILE, BLOCK, POSITION, DAY)]
    # Spark's hash skips nulls, so (null, "a") and ("a", null) need telling apart.
    row_hash = sql.xxhash64(*(part for name in values for part in (sql.col(name), sql.col(name).isNull())))
    bucket = sql.when(sql.col(REJECTED).isNull(), sql.pmod(shuffle_key(), sql.lit(SAMPLED_PLACES)))
    groups = rows.groupBy(DAY, REJECTED, bucket).agg(
        sql.count("*").alias("rows"),
        sql.sum(row_hash).alias("content"),
        sql.min_by(place(), shuffle_key()).alias("place"),
    )
    totals = groups.groupBy(DAY, REJECTED).agg(sql.sum("rows"), sql.sum("content"), sql.collect_list("place"))
    days: dict[date | None, DaySurvey] = defaultdict(DaySurvey)
    for day, reason, count, content, places in totals.collect():
        if reason is None:
            days[day].kept, days[day].content, days[day].places = count, content, [tuple(p) for p in places]
        else:
            days[day].rejected[reason] = count
    return dict(days)
