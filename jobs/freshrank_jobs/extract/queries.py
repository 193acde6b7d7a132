"""Runs `logs.sql` for a period, on the spec's files and Spark's catalog."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

import pyarrow as pa
from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sql
from pyspark.sql.pandas.types import from_arrow_schema, to_arrow_schema

from freshrank.errors import InputError
from freshrank.logs.expanding import MADE
from freshrank.logs.files import FAULT, LINE, Wanted
from freshrank.logs.input_files import InputFiles
from freshrank.logs.listing import Listing
from freshrank.logs.logged_column import require_columns
from freshrank.logs.parts import POSITION
from freshrank.logs.source import Source
from freshrank.periods import Period, end_of, start_of
from freshrank.spec.logs import MAIN_TABLE, Expand, Logs, Table
from freshrank.spec.names import respelt
from freshrank_jobs.extract.batches import QUERY
from freshrank_jobs.extract.expressions import timestamp_of
from freshrank_jobs.extract.frames import CANNOT_READ, column, frame_of, settled_schema, translate_errors
from freshrank_jobs.extract.inventory import Inventory
from freshrank_jobs.extract.query_faults import Query
from freshrank_jobs.extract.reading import PART, expanded_by_pieces, in_plain_types
from freshrank_jobs.extract.sql_uses import uses

_DOES_NOT_WORK = "logs.sql does not work", "Correct it in the spec."
# With these, a column can change the result without being named.
_ALL_COLUMNS = re.compile(
    r"(distinct\s+|,\s*|(?<!count)\(\s*)(\w+\.)?\*|\b(union(?!\s+all)|except|intersect|natural)\b", re.IGNORECASE
)


def queried(
    spark: SparkSession,
    logs: Logs,
    inventory: Inventory,
    input_files: InputFiles,
    day: Period,
    main: DataFrame | None = None,
) -> DataFrame:
    """Return the query's rows, and after them the rows and lines that it cannot read, so that those are counted.

    `main` stands in for the files of `logs.path`.
    """
    inventory = replace(
        inventory, wanted=replace(inventory.wanted, rows=None, every=bool(_ALL_COLUMNS.search(logs.sql or "")))
    )
    tables: dict[str, Table] = logs.tables | ({MAIN_TABLE: logs} if logs.path and main is None else {})
    listings, views, malformed = input_files.tables[day] | {MAIN_TABLE: input_files.logs[day]}, {}, {}
    for name, table in tables.items():
        reader = inventory.reader(table, {day: listings[name]})
        columns = settled_schema(reader, list(dict.fromkeys(own for part in reader.parts for own in part.sources)))
        frame = frame_of(spark, reader, reader.tasks(spark.sparkContext.defaultParallelism), columns, logs.timezone)
        views[name] = frame.where(sql.col(FAULT).isNull()).drop(PART, POSITION, FAULT, LINE)
        if any(part.format in ("csv", "jsonl") for part in reader.parts):
            malformed[name] = frame.where(sql.col(FAULT).isNotNull()).select(FAULT, LINE)
    query = _query(spark, logs, day, views if main is None else views | {MAIN_TABLE: main}, inventory.wanted, listings)
    with translate_errors(*_DOES_NOT_WORK):
        frame = query.run(query.views)
    if len(set(frame.columns)) < len(frame.columns):
        raise InputError(f"logs.sql gives two columns of one name, among {', '.join(frame.columns):.300}. Drop one.")
    with translate_errors(*CANNOT_READ):
        frame, unreadable = query.audited(malformed) if main is None else (frame, [])
    frame = frame.withColumns(dict.fromkeys((FAULT, LINE), sql.lit(None).cast("string")))
    for lines in unreadable:
        frame = frame.unionByName(lines, allowMissingColumns=True)
    used = [name for name in frame.columns if name in (*inventory.wanted.names, FAULT, LINE)]
    return _expanded(frame, logs.expand, used) if logs.expand else frame


def _query(
    spark: SparkSession,
    logs: Logs,
    day: Period,
    views: Mapping[str, DataFrame],
    wanted: Wanted,
    listings: Mapping[str, Listing],
) -> Query:
    start, end = start_of(day, logs.timezone), end_of(day, logs.timezone)
    bounds = {"day": day[:10], "start": start, "end": end, "labels_until": Source(logs).labels_until(day)}

    def run(own: Mapping[str, DataFrame]) -> DataFrame:
        for name, view in own.items():
            view.createOrReplaceTempView(name)
        # Wrapping it as a subquery rules out any statement that is not a query.
        frame = spark.sql(f"SELECT * FROM ({(logs.sql or '').strip().rstrip(';')}\n)", bounds)
        return frame.toDF(*respelt(frame.columns, wanted.names))

    kinds = {use.kind for use in uses(logs.sql or "") if use.path[-1] == logs.time}
    with translate_errors(*_DOES_NOT_WORK):
        if (
            "time" in kinds
            and not kinds & {"text", "number", "cast"}
            and logs.time in getattr(views.get(MAIN_TABLE), "columns", ())
        ):
            with suppress(AnalysisException):  # A query that was written for the logged value gets that.
                main = views[MAIN_TABLE]
                run(timed := {**views, MAIN_TABLE: main.withColumn(logs.time or "", timestamp_of(main, logs))})
                views = timed
    return Query(logs, views, run, wanted.outcomes, (start, end), listings)


def _expanded(frame: DataFrame, expand: Expand, used: list[str]) -> DataFrame:
    require_columns(frame.columns, [expand.shown, expand.clicked], QUERY)
    frame, kept = frame.select(*map(column, used)), [name for name in used if name not in MADE.names]
    fields = [*(field for field in to_arrow_schema(frame.schema, timezone="UTC") if field.name in kept), *MADE]
    carried = pa.schema(field.with_nullable(True) for field in fields)

    def work(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            rows = in_plain_types(pa.table(batch)).append_column(POSITION, pa.repeat(0, len(batch)))
            for piece in expanded_by_pieces(rows, expand, [name for name in kept if name != LINE]):
                yield from piece.select(carried.names).cast(carried).to_batches()

    return frame.mapInArrow(work, from_arrow_schema(carried, prefer_timestamp_ntz=True))
