"""The Spark job: survey the days that lack records, write those whose rows are new, and publish them."""

import logging
import shutil
import uuid
from collections.abc import Mapping
from itertools import groupby
from pathlib import Path

from pyspark.sql import DataFrame, SparkSession

from freshrank import bulk
from freshrank.errors import FreshrankError, InputError
from freshrank.periods import Period
from freshrank.records.manifest import MANIFEST, Manifest, Shard, Slice
from freshrank.records.schema import Schema
from freshrank.spec import Spec
from freshrank.storage import Document, digest, publish_folder
from freshrank.window import Delivery, Window, extraction_settings, history_days
from freshrank_jobs.stages.context import Context
from freshrank_jobs.stages.extract import reading, rejects
from freshrank_jobs.stages.extract.cluster import still_wanted, supervised
from freshrank_jobs.stages.extract.days import read_days
from freshrank_jobs.stages.extract.direct import Direct, file_checksums
from freshrank_jobs.stages.extract.frames import blaming
from freshrank_jobs.stages.extract.survey import Boundaries, DaySurvey, survey
from freshrank_jobs.stages.extract.writing import DayToWrite, ShardName, write_shards

log = logging.getLogger("freshrank")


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
    with blaming("Cannot read the logs", "Repair or replace that file."):
        rows, direct = read_days(spark, spec, delivery, unread)
        # Only its place ties a row's joined values to its direct ones.
        found = survey(rows, by_place=any(direct.values()))
        _check_usable(context, delivery, rows, found)
    dated = {day: content for day, content in found.items() if day}
    sizes = _sizes(spec, delivery, dated)
    history = history_days(spec, context.day, sizes)
    days = {day: dated[day] for day in history if day in dated}
    settings = extraction_settings(spec)
    checksums = file_checksums(spark, {day: unread[day].files for day in days if direct.get(day)})
    revisions = {
        day: digest(settings, s.kept, s.filtered, s.content, sorted(s.rejected.items()), checksums.get(day))
        for day, s in days.items()
    }
    new = {day: days[day] for day, revision in revisions.items() if not workspace.revision(day, revision).exists()}
    if new:
        with blaming("Cannot read the logs", "Repair or replace that file.", only_files=True):
            _publish(context, rows, direct, new, revisions)
    if spec.logs.by_day:
        for day, revision in revisions.items():
            Receipt(revision=revision).write(_receipt_file(context, delivery, day))
    return Window(
        day=context.day,
        settings=settings,
        revisions=known | revisions,
        sizes={day: sizes[day] for day in known | revisions},
        beyond_history=delivery.beyond_history + sorted(day for day in dated if day < history[0]),
        bytes_read=sum(listing.size for listing in unread.values()),
        undated=found.get(None, DaySurvey()).rejected,
    )


def _receipt_file(context: Context, delivery: Delivery, day: Period) -> Path:
    return (
        context.workspace.day(day)
        / "receipts"
        / f"{digest(extraction_settings(context.spec), delivery.fingerprint(day))}.json"
    )


def _already_extracted(context: Context, delivery: Delivery) -> dict[Period, str]:
    """Earlier days keep the joined values that they were extracted with. The run's own day is always read again."""
    earlier = [day for day in delivery.logs if day != context.day]
    receipts = {day: Receipt.read_if_present(_receipt_file(context, delivery, day)) for day in earlier}
    return {
        day: receipt.revision
        for day, receipt in receipts.items()
        if receipt and context.workspace.revision(day, receipt.revision).exists()
    }


def _check_usable(context: Context, delivery: Delivery, rows: DataFrame, found: dict[Period | None, DaySurvey]) -> None:
    spec, day, listing = context.spec, context.day, delivery.logs[context.day]
    dated = {each: content for each, content in found.items() if each}
    if aside := rejects.collect(rows, {each: found[each] for each in found if (each or day) <= day}, day):
        rejects.keep(aside, path := context.workspace.rejected / f"{delivery.window_name}.jsonl")
        log.warning("Unusable rows are kept, with their reasons, in %s", path)
    undated, total = found.get(None, DaySurvey()), sum(content.rows for content in found.values())
    rejects.require_fit(undated, total, rejects.MAX_UNDATED_SHARE, f"rows of {listing.path}", aside)
    if day not in dated:
        remedy = "It is empty"
        if dated and not spec.logs.by_day:
            remedy = (
                f"Its rows run from {min(dated)} to {max(dated)}; pick a day that has some, or set logs.time_format"
            )
        raise InputError(f"There are no logs for {day} in {listing.path}. {remedy}.")
    own = dated[day]
    if not own.rows:
        raise InputError(f"logs.where keeps none of the {own.filtered:,} rows of {day}. It names the rows to keep.")
    rejects.require_fit(own, own.rows, rejects.MAX_REJECTED_SHARE, f"rows of {day}", aside)
    rejects.require_plain_labels(spec, own, f"rows of {day}")


def _sizes(spec: Spec, delivery: Delivery, found: dict[Period, DaySurvey]) -> dict[Period, float]:
    """Each day's bytes of logs. Days that share files share their bytes by rows."""
    if spec.logs.by_day:
        return {day: listing.size for day, listing in delivery.logs.items()}
    total = max(sum(content.rows for content in found.values()), 1)
    return {day: delivery.logs[delivery.day].size * content.rows / total for day, content in found.items()}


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
                day=day,
                revision=revisions[day],
                columns=schema,
                rejected=content.rejected,
                filtered=content.filtered,
                slices=slices,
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
