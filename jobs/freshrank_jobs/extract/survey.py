"""The first pass over the logs finds what each day holds and where to slice it. Its result is small."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from pyspark.sql import DataFrame
from pyspark.sql import functions as sql

from freshrank.logs.rejections import Rejection
from freshrank.periods import Period
from freshrank.records.manifest import SLICES_A_CUT
from freshrank.storage.documents import Document
from freshrank_jobs.extract.columns import AS_LOGGED, REJECTED, SIGNS, TIME
from freshrank_jobs.extract.frames import BLOCK, PATH, POSITION
from freshrank_jobs.extract.shaping import FILTERED

DAY = "__day"
SAMPLED_PLACES = 1024
MIN_SLICE_ROWS = 100
SLICES = 20
# A slice is the least that can be held out, so a huge day has more of them.
LARGE_SLICE_ROWS, MAX_SLICES = 5_000_000, 200
MAX_TIED_SHARE = 0.05
_LAST_NAME = "\U0010ffff"

# Rows are ordered by time, and then by file, split and position.
Place = tuple[int, str, int, int]


class Boundaries(Document):
    """Records where each slice of a day but the first begins. Later revisions keep these, and may add more."""

    KIND = "boundaries"

    starts: list[Place]
    end: Place  # no row delivered so far is after this
    files: list[str]
    first_index: int = 0

    def by_time_alone(self) -> "Boundaries":
        """Drop the file positions. Rows at a boundary's exact time go before it, so no learnt row is held out."""
        starts = [(start[0] + 1, "", 0, 0) for start in self.starts]
        return self.model_copy(update={"starts": starts, "end": (self.end[0], _LAST_NAME, 0, 0)})


@dataclass
class DaySurvey:
    kept: int = 0
    rejected: Counter[Rejection] = field(default_factory=Counter)
    filtered: int = 0
    signs: int = 0  # of the labels, over all kept rows
    content: int = 0  # a digest of the rows that does not depend on their order
    places: list[Place] = field(default_factory=list)  # a sample
    end: Place = (0, "", 0, 0)
    files: list[str] = field(default_factory=list)

    @property
    def rows(self) -> int:
        """Count the rows that passed the filter, whether they are usable or not."""
        return self.kept + self.rejected.total()

    def boundaries(self, earlier: Boundaries | None) -> Boundaries:
        """Choose where slices begin. Rows that come after an earlier delivery's last get slices of their own."""
        first_index = earlier.first_index if earlier else 0
        if earlier and not set(earlier.files) <= set(self.files):
            # The day was rewritten under other file names, so only a row's time tells which slice it was in.
            times = {place[0] for place in (*earlier.starts, earlier.end)}
            if sum(place[0] in times for place in self.places) > max(MAX_TIED_SHARE * len(self.places), len(times)):
                earlier, first_index = None, first_index + SLICES_A_CUT
            else:
                earlier = earlier.by_time_alone()
        if earlier and self.end <= earlier.end:
            return earlier.model_copy(update={"files": self.files})
        # A small day is one slice, or a holdout of a few days would be a few hundred files.
        count = 1 if self.kept < 10 * MIN_SLICE_ROWS else min(self.kept // MIN_SLICE_ROWS, SLICES)
        count = max(count, min(self.kept // LARGE_SLICE_ROWS, MAX_SLICES))
        places = sorted(place for place in self.places if earlier is None or place > earlier.end)
        count = count * len(places) // len(self.places)
        kept = [*earlier.starts, (*earlier.end[:3], earlier.end[3] + 1)] if earlier else []
        starts = kept + [places[len(places) * at // count] for at in range(1, count)]
        return Boundaries(starts=starts, end=self.end, files=self.files, first_index=first_index)


def survey(rows: DataFrame, by_place: bool) -> dict[Period | None, DaySurvey]:
    """Summarise each day, with rows of no day under None. With `by_place`, the digest covers rows' positions."""
    values = [name for name in rows.columns if name not in (PATH, BLOCK, POSITION, DAY, SIGNS, AS_LOGGED)] + [
        POSITION
    ] * by_place
    # Spark's hash skips nulls, so (null, "a") and ("a", null) need telling apart.
    row_hash = sql.xxhash64(*(part for name in values for part in (sql.col(name), sql.col(name).isNull())))
    draw = sql.xxhash64(TIME, BLOCK, POSITION)
    bucket = sql.when(sql.col(REJECTED).isNull(), sql.pmod(draw, sql.lit(SAMPLED_PLACES))).alias("bucket")
    # Only numbers are aggregated over the rows: with anything else, Spark sorts them all first.
    by_split = rows.groupBy(DAY, REJECTED, bucket, PATH, BLOCK).agg(
        sql.count("*").alias("rows"),
        sql.sum(row_hash).alias("content"),
        sql.bit_or(SIGNS).alias(SIGNS),
        sql.min(draw).alias("draw"),
        *(sql.min_by(name, draw).alias(name) for name in (TIME, POSITION)),
        *(sql.max(name).alias(f"last{name}") for name in (TIME, POSITION)),
    )
    # Only the file's name is used, so that moving the logs changes nothing.
    file = sql.substring_index(PATH, "/", -1)
    groups = by_split.groupBy(DAY, REJECTED, "bucket").agg(
        sql.sum("rows").alias("rows"),
        sql.sum(sql.xxhash64("content", file) if by_place else "content").alias("content"),
        sql.min_by(sql.struct(TIME, file, BLOCK, POSITION), sql.xxhash64("draw", file)).alias("place"),
        sql.max(sql.struct(f"last{TIME}", file, BLOCK, f"last{POSITION}")).alias("end"),
        sql.collect_set(file).alias("files"),
        sql.bit_or(SIGNS).alias(SIGNS),
    )
    files = sql.array_distinct(sql.flatten(sql.collect_set("files")))
    totals = groups.groupBy(DAY, REJECTED).agg(
        sql.sum("rows"), sql.sum("content"), sql.collect_list("place"), sql.max("end"), files, sql.bit_or(SIGNS)
    )
    days: dict[Period | None, DaySurvey] = defaultdict(DaySurvey)
    for day, reason, count, content, places, end, names, signs in totals.collect():
        if reason is None:
            days[day].kept, days[day].content, days[day].files = count, content, sorted(names)
            days[day].places, days[day].end = [tuple(place) for place in places], tuple(end)
            days[day].signs = signs
        elif reason == FILTERED:
            days[day].filtered = count
        else:
            days[day].rejected[Rejection.from_code(reason)] = count
    return dict(days)
