"""Turns a period's files into one row for each impression, by the spec's query, lists, joins and filter."""

from collections.abc import Mapping
from datetime import datetime
from zoneinfo import ZoneInfo

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as sql
from pyspark.sql.types import ArrayType, BooleanType

from freshrank.errors import InputError
from freshrank.features.keys import WHOLE_FLOAT
from freshrank.logs.rejections import Reason, Rejection
from freshrank.logs.sources import Listing, labels_until
from freshrank.periods import Period, end_of
from freshrank.spec import Spec
from freshrank.spec.limits import LIST_ITEMS
from freshrank.spec.logs import MAIN_TABLE, Expand, Logs
from freshrank_jobs.extract import reading
from freshrank_jobs.extract.expressions import evaluated
from freshrank_jobs.extract.frames import (
    BLOCK,
    BOOKKEEPING,
    FAULT,
    MALFORMED,
    PATH,
    POSITION,
    as_text,
    column,
    no_text,
    require,
    translate_errors,
)

FILTERED = "filtered"


class Shaper:
    """Shapes the rows of any number of periods, and reads the joined tables only once."""

    def __init__(self, spark: SparkSession, spec: Spec) -> None:
        self._spark, self._logs, self._wanted = spark, spec.logs, spec.mentioned_columns
        self._lookups = [(reading.read_lookup(spark, join, self._wanted), join.key) for join in spec.logs.joins]

    def where(self, listing: Listing) -> str:
        """Describe where the columns come from, for use in error messages."""
        return ("the query's result" if self._logs.sql else listing.path) + " or the tables joined to it" * bool(
            self._lookups
        )

    def read(self, day: Period, listing: Listing, tables: Mapping[str, Listing]) -> DataFrame:
        logs = self._logs
        frames = {name: reading.read(self._spark, logs.tables[name], own, self._wanted) for name, own in tables.items()}
        if logs.path:
            frames[MAIN_TABLE] = reading.read(self._spark, logs, listing, self._wanted)
        return _queried(self._spark, logs, day, frames) if logs.sql else frames[MAIN_TABLE]

    def shape(self, frame: DataFrame, listing: Listing) -> DataFrame:
        logs, where = self._logs, self.where(listing)
        if logs.expand:
            frame = _expanded(frame, logs.expand, where)
        for lookup, key in self._lookups:
            frame = reading.left_join(frame, lookup, key, listing.path)
        for name in logs.derive:
            frame = derived(frame, logs, name, where)
        if logs.where:
            frame = evaluated(frame, {"__kept": ("logs.where", logs.where)}, logs, where)
            kind = frame.schema["__kept"].dataType
            if not (isinstance(kind, BooleanType) or logs.where in frame.columns):
                raise InputError(f"logs.where ({logs.where}) gives {kind.simpleString():.80}. Make it true or false.")
            frame = _with_fault(frame, ~sql.col("__kept").cast("boolean").eqNullSafe(True), FILTERED).drop("__kept")
        return frame


def derived(frame: DataFrame, logs: Logs, name: str, where: str) -> DataFrame:
    return evaluated(frame, {name: (f"The derived column {name}", logs.derive[name])}, logs, where)


def _with_fault(frame: DataFrame, condition: Column, code: str) -> DataFrame:
    return frame.withColumn(FAULT, sql.coalesce(FAULT, sql.when(condition, code)))


def _queried(spark: SparkSession, logs: Logs, day: Period, tables: Mapping[str, DataFrame]) -> DataFrame:
    """Run `logs.sql`. A hash of each row stands in for its position. Malformed lines are kept, to be counted."""
    for name, table in tables.items():
        table.where(sql.col(MALFORMED).isNull()).drop(*BOOKKEEPING).createOrReplaceTempView(name)
    start = datetime.fromisoformat(day).replace(tzinfo=ZoneInfo(logs.timezone))
    bounds = {
        "day": day[:10],
        "start": start,
        "end": end_of(day, logs.timezone),
        "labels_until": labels_until(logs, day),
    }
    with translate_errors("logs.sql does not work", "Correct it in the spec."):
        # Wrapping it as a subquery rules out any statement that is not a query.
        frame = spark.sql(f"SELECT * FROM ({(logs.sql or '').strip().rstrip(';')}\n)", bounds)
    if len(set(frame.columns)) < len(frame.columns):
        raise InputError(f"logs.sql gives two columns of one name, among {', '.join(frame.columns):.300}. Drop one.")
    hashed = [column(field.name) for field in frame.schema if "map<" not in field.dataType.simpleString()]
    place = {
        PATH: sql.lit(""),
        BLOCK: sql.lit(0).cast("long"),
        POSITION: sql.shiftrightunsigned(sql.xxhash64(*hashed), 24),
    }
    frame = frame.withColumns(place | {MALFORMED: no_text(), FAULT: no_text()})
    for table in tables.values():
        frame = frame.unionByName(table.where(sql.col(MALFORMED).isNotNull()).select(*BOOKKEEPING), True)
    return frame


def _expanded(frame: DataFrame, expand: Expand, where: str) -> DataFrame:
    require(frame, [expand.shown, expand.clicked], where)

    def items(name: str) -> Column:
        listed = isinstance(frame.schema[name].dataType, ArrayType)
        text = sql.array_join(column(name).cast("array<string>"), expand.separator) if listed else as_text(frame, name)
        parts = sql.split(sql.coalesce(text, sql.lit("")), sql.lit(f"\\Q{expand.separator}\\E"))
        return sql.transform(sql.array_remove(parts, ""), lambda item: sql.regexp_replace(item, WHOLE_FLOAT, "$1"))

    frame = frame.withColumns({"__shown": items(expand.shown), "__clicked": items(expand.clicked)})
    count, strays = sql.array_size("__shown"), sql.array_size(sql.array_except("__clicked", "__shown"))
    frame = _with_fault(frame, count == 0, Rejection(Reason.EMPTY_LIST, expand.shown).code)
    frame = _with_fault(frame, count > LIST_ITEMS, Rejection(Reason.LIST_TOO_LONG, expand.shown, LIST_ITEMS).code)
    frame = _with_fault(frame, strays > 0, Rejection(Reason.STRAY_CLICK, expand.clicked).code)
    sound = sql.when(sql.col(FAULT).isNull() & sql.col(MALFORMED).isNull(), sql.col("__shown"))
    frame = frame.select("*", sql.posexplode_outer(sound).alias("__at", "__item"))
    made = {
        "item": sql.col("__item"),
        "position": sql.col("__at") + 1,
        "clicked": sql.array_contains("__clicked", sql.col("__item")),
        POSITION: sql.col(POSITION) * LIST_ITEMS + sql.coalesce("__at", sql.lit(0)),
    }
    return frame.withColumns(made).drop("__shown", "__clicked", "__at", "__item")
