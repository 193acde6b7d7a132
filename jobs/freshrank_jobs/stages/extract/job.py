"""The Spark job: survey the days that lack records, write those whose rows are new, and publish them."""

import logging
import shutil
import uuid
from collections.abc import Mapping
from functools import partial, reduce
from itertools import groupby
from pathlib import Path

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sql

from freshrank import bulk
from freshrank.errors import FreshrankError, InputError
from freshrank.periods import Period
from freshrank.records.manifest import MANIFEST, Manifest, Shard, Slice
from freshrank.records.schema import Schema
from freshrank.sources import Listing, format_of
from freshrank.spec import Spec
from freshrank.storage import Document, digest, publish_folder
from freshrank.window import Delivery, Window, extraction_settings, history_days
from freshrank_jobs.stages.context import Context
from freshrank_jobs.stages.extract import reading
from freshrank_jobs.stages.extract.cluster import still_wanted, supervised
from freshrank_jobs.stages.extract.columns import TIME, prepare
from freshrank_jobs.stages.extract.direct import Direct, direct_columns, file_checksums
from freshrank_jobs.stages.extract.survey import DAY, Boundaries, DaySurvey, survey
from freshrank_jobs.stages.extract.writing import DayToWrite, ShardName, write_shards

log = logging.getLogger("freshrank")
# Past these, the spec does not fit the logs. Fewer rejected rows are for the data checks, which see no undated ones.
MAX_REJECTED_SHARE, MAX_UNDATED_SHARE = 0.5, 0.1


class Receipt(Document):
    """These files, read with these settings, gave this revision. It spares a run from reading old days again."""

    revision: str


def extract_window(context: Context, delivery: Delivery) -> None:
    spark = SparkSession.builder.appName(f"freshrank {context.spec.name} {context.day}").getOrCreate()
    with supervised(spark, context):
        window = _extract(spark, context, delivery)
    with still_wanted(context):
        window.write(context.workspace.window(delivery.window_name))


def _extract(spark: SparkSession, context: Context, delivery: Delivery) -> Window:
    spec, workspace = context.spec, context.workspace
    known = _already_extracted(context, delivery)
    unread = {day: listing for day, listing in delivery.logs.items() if day not in known}
    reading.configure(spark, spec.logs)
    with reading.blaming("Cannot read the logs", "Repair or replace that file."):
        rows, direct = _read_days(spark, spec, unread, delivery.joins)
        # Only its place ties a row's joined values to its direct ones.
        found = survey(rows, by_place=any(direct.values()))
    undated = found.pop(None, DaySurvey())
    dated = {day: content for day, content in found.items() if day}
    _check_usable(context, delivery, dated, undated)
    sizes = _sizes(spec, delivery, dated)
    history = history_days(spec, context.day, sizes)
    days = {day: dated[day] for day in history if day in dated}
    settings = extraction_settings(spec)
    checksums = file_checksums(spark, {day: unread[day].files for day in days if direct.get(day)})
    revisions = {
        day: digest(settings, s.kept, s.content, sorted(s.rejected.items()), checksums.get(day))
        for day, s in days.items()
    }
    new = {day: days[day] for day, revision in revisions.items() if not workspace.revision(day, revision).exists()}
    if new:
        with reading.blaming("Cannot read the logs", "Repair or replace that file.", only_files=True):
            _publish(context, rows, direct, new, revisions)
    if spec.logs.by_day:
        for day, revision in revisions.items():
            Receipt(revision=revision).write(_receipt_file(context, day, unread[day]))
    return Window(
        day=context.day,
        settings=settings,
        revisions=known | revisions,
        sizes={day: sizes[day] for day in known | revisions},
        beyond_history=delivery.beyond_history + sorted(day for day in dated if day < history[0]),
        bytes_read=sum(listing.size for listing in unread.values()),
        undated_rows=undated.rows,
    )


def _receipt_file(context: Context, day: Period, listing: Listing) -> Path:
    return (
        context.workspace.day(day)
        / "receipts"
        / f"{digest(extraction_settings(context.spec), listing.fingerprint)}.json"
    )


def _already_extracted(context: Context, delivery: Delivery) -> dict[Period, str]:
    """Earlier days keep the joined values that they were extracted with. The run's own day is always read again."""
    earlier = {day: listing for day, listing in delivery.logs.items() if day != context.day}
    receipts = {day: Receipt.read_if_present(_receipt_file(context, day, listing)) for day, listing in earlier.items()}
    return {
        day: receipt.revision
        for day, receipt in receipts.items()
        if receipt and context.workspace.revision(day, receipt.revision).exists()
    }


def _read_days(
    spark: SparkSession, spec: Spec, listings: Mapping[Period, Listing], joins: list[Listing]
) -> tuple[DataFrame, dict[Period, Direct]]:
    """The prepared rows, and for each day the columns that are left for tasks to read."""
    lookups = [(reading.read_lookup(spark, join), join.key) for join in spec.logs.joins]
    in_own_files = spec.logs.by_day and all(map(reading.keeps_order, joins))
    frames, direct = [], {}
    for day, listing in listings.items():
        frame = reading.read(spark, spec.logs, listing)
        if in_own_files and format_of(spec.logs, listing) == "parquet":
            direct[day] = direct_columns(frame, listing.files[0], spec.features)
        for lookup, key in lookups:
            frame = reading.left_join(frame, lookup, key, listing.path)
        where = listing.path + (" or the tables joined to it" if lookups else "")
        prepared = prepare(frame, spec, where, left_out=direct.get(day, ()))
        dated = sql.to_date(sql.timestamp_micros(TIME))
        from_time = sql.when(dated.between("1900-01-01", "2999-12-31"), dated.cast("string"))
        frames.append(prepared.withColumn(DAY, sql.lit(day) if spec.logs.by_day else from_time))
    return reduce(partial(DataFrame.unionByName, allowMissingColumns=True), frames), direct


def _check_usable(context: Context, delivery: Delivery, found: dict[Period, DaySurvey], undated: DaySurvey) -> None:
    spec, day, listing = context.spec, context.day, delivery.logs[context.day]
    total = undated.rows + sum(content.rows for content in found.values())
    _require_fit(undated, total, MAX_UNDATED_SHARE, f"rows of {listing.path}")
    if undated.rows:
        log.warning("%s rows of %s have no readable time, and belong to no day", undated.rows, listing.path)
    if day not in found:
        span = f"Its rows run from {min(found)} to {max(found)}; pick a day that has some" if found else "It is empty"
        raise InputError(
            f"There are no logs for {day} in {listing.path}. {'It is empty' if spec.logs.by_day else span}."
        )
    _require_fit(found[day], found[day].rows, MAX_REJECTED_SHARE, f"rows of {day}")


def _sizes(spec: Spec, delivery: Delivery, found: dict[Period, DaySurvey]) -> dict[Period, float]:
    """Each day's bytes of logs. Days that share files share their bytes by rows."""
    if spec.logs.by_day:
        return {day: listing.size for day, listing in delivery.logs.items()}
    total = sum(content.rows for content in found.values())
    return {day: delivery.logs[delivery.day].size * content.rows / total for day, content in found.items()}


def _require_fit(content: DaySurvey, total: int, most: float, what: str) -> None:
    rejected = content.rejected.total()
    if rejected > most * total:
        reasons = "; ".join(f"{reason} in {rows:,}" for reason, rows in content.rejected.most_common(3))
        raise InputError(
            f"{rejected:,} of the {total:,} {what} are unusable, which is over {most:.0%}: {reasons}. "
            "Correct the logs, or how the spec reads them."
        )


def _boundaries(context: Context, day: Period, content: DaySurvey) -> Boundaries:
    path = context.workspace.day(day) / f"boundaries-{digest(context.spec.logs.timing)}.json"
    with context.workspace.lock("boundaries"):
        boundaries = content.boundaries(Boundaries.read_if_present(path))
        boundaries.write(path)
    return boundaries


def _publish(
    context: Context,
    rows: DataFrame,
    direct: Mapping[Period, Direct],
    days: Mapping[Period, DaySurvey],
    revisions: Mapping[Period, str],
) -> None:
    workspace, schema = context.workspace, Schema.of(context.spec)
    attempt = workspace.records / f".attempt-{uuid.uuid4().hex[:12]}"
    places = {day: bulk.claim(workspace, workspace.revision(day, revisions[day])) for day in days}
    layout = {
        day: DayToWrite(
            content.kept, _boundaries(context, day, content), direct.get(day, {}), places[day] or attempt / day
        )
        for day, content in days.items()
        if content.kept
    }
    try:
        shards = write_shards(rows, schema, layout) if layout else {}
        for day, content in days.items():
            slices = _slices(day, revisions[day], shards)
            manifest = Manifest(
                day=day, revision=revisions[day], columns=schema, rejected=content.rejected, slices=slices
            )
            if manifest.kept != content.kept:
                raise FreshrankError(
                    f"The logs of {day} had {content.kept:,} usable rows and then {manifest.kept:,}: they changed "
                    "while they were read. Run again once they are complete."
                )
            manifest.write(attempt / day / MANIFEST)
            if place := places[day]:
                (place / MANIFEST).upload(attempt / day / MANIFEST)
                bulk.Pointer(url=str(place)).write(attempt / day / bulk.POINTER)
            with still_wanted(context):
                publish_folder(attempt / day, workspace.revision(day, revisions[day]))
    finally:
        shutil.rmtree(attempt, ignore_errors=True)


def _slices(day: Period, revision: str, shards: Mapping[ShardName, Shard]) -> list[Slice]:
    names = sorted((name for name in shards if name.day == day), key=lambda name: (name.slice, name.part))
    return [
        Slice(day=day, index=index, revision=revision, shards=[shards[name] for name in group])
        for index, group in groupby(names, key=lambda name: name.slice)
    ]
