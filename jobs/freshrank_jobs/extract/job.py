"""The Spark job: survey the days that lack records, write those whose rows are new, and publish them."""

import logging
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import groupby

from pyspark.sql import DataFrame, SparkSession

from freshrank.errors import FreshrankError, InputError
from freshrank.lifecycle.datasets import DatasetVersion
from freshrank.logs.input_files import InputFiles, history_days
from freshrank.logs.rejections import by_message
from freshrank.periods import Period
from freshrank.records.manifest import MANIFEST, Manifest, Shard, Slice
from freshrank.records.schema import Schema
from freshrank.spec import Spec
from freshrank.state.datasets import record_receipt, reusable_revisions
from freshrank.storage.documents import digest
from freshrank.storage.files import attempt_path
from freshrank_jobs.context import Context
from freshrank_jobs.extract import reading, rejects
from freshrank_jobs.extract.cluster import require_wanted, supervised
from freshrank_jobs.extract.days import read_days
from freshrank_jobs.extract.direct import Direct, file_checksums
from freshrank_jobs.extract.frames import translate_errors
from freshrank_jobs.extract.survey import Boundaries, DaySurvey, survey
from freshrank_jobs.extract.writing import DayToWrite, ShardName, write_shards

log = logging.getLogger("freshrank")


def extract_dataset(context: Context, input_files: InputFiles) -> None:
    spark = SparkSession.builder.appName(f"freshrank {context.spec.name} {context.day}").getOrCreate()
    with supervised(spark, context):
        dataset = _extract(spark, context, input_files)
    with context.workspace.transaction():
        require_wanted(context)
        context.workspace.documents.put(input_files.dataset_name, dataset)


def _extract(spark: SparkSession, context: Context, input_files: InputFiles) -> DatasetVersion:
    spec, workspace = context.spec, context.workspace
    known = reusable_revisions(workspace, input_files)
    unread = {day: listing for day, listing in input_files.logs.items() if day not in known}
    reading.configure(spark, spec.logs)
    with (
        _offering_exclusion(context.day, unread),
        translate_errors("Cannot read the logs", "Repair or replace that file."),
    ):
        rows, direct = read_days(spark, spec, input_files, unread)
        # A row's joined values and its direct ones are tied together only by its position.
        found = survey(rows, by_place=any(direct.values()))
    with translate_errors("Cannot read the logs", "Repair or replace that file."):
        _check_usable(context, input_files, rows, found)
    dated = {day: content for day, content in found.items() if day}
    sizes = _sizes(spec, input_files, dated)
    history = history_days(spec, context.day, sizes)
    days = {day: dated[day] for day in history if day in dated}
    settings = input_files.settings
    checksums = file_checksums(spark, {day: unread[day].files for day in days if direct.get(day)})
    revisions = {
        day: digest(settings, s.kept, s.filtered, s.content, sorted(by_message(s.rejected).items()), checksums.get(day))
        for day, s in days.items()
    }
    new = {day: days[day] for day, revision in revisions.items() if not workspace.revision(day, revision).exists()}
    if new:
        with translate_errors("Cannot read the logs", "Repair or replace that file.", only_files=True):
            _publish(context, rows, direct, new, revisions)
    if spec.logs.by_day:
        for day, revision in revisions.items():
            record_receipt(workspace, input_files, day, revision)
    return DatasetVersion(
        day=context.day,
        settings=settings,
        revisions=known | revisions,
        sizes={day: sizes[day] for day in known | revisions},
        beyond_history=input_files.beyond_history + sorted(day for day in dated if day < history[0]),
        unread=input_files.unread,
        bytes_read=sum(listing.size for listing in unread.values()),
        undated=by_message(found.get(None, DaySurvey()).rejected),
    )


@contextmanager
def _offering_exclusion(own_day: Period, days: Collection[Period]) -> Iterator[None]:
    """Add the way out to an error from reading, if the broken file may belong to an earlier day."""
    try:
        yield
    except FreshrankError as error:
        if set(days) == {own_day}:
            raise
        advice = f"If an earlier day than {own_day} cannot be repaired, `freshrank exclude` lets runs go on without it."
        raise type(error)(f"{error} {advice}") from None


def _check_usable(
    context: Context, input_files: InputFiles, rows: DataFrame, found: dict[Period | None, DaySurvey]
) -> None:
    spec, day, listing = context.spec, context.day, input_files.logs[context.day]
    dated = {each: content for each, content in found.items() if each}
    if aside := rejects.collect(rows, {each: found[each] for each in found if (each or day) <= day}, day):
        folder, name = context.workspace.rejected, f"{input_files.dataset_name}.jsonl"
        rejects.keep(aside, folder, name)
        log.warning("Unusable rows are kept, with their reasons, in %s", folder / name)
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


def _sizes(spec: Spec, input_files: InputFiles, found: dict[Period, DaySurvey]) -> dict[Period, float]:
    """Return each day's bytes of logs. Days that share files divide the bytes in proportion to their rows."""
    if spec.logs.by_day:
        return {day: listing.size for day, listing in input_files.logs.items()}
    total = max(sum(content.rows for content in found.values()), 1)
    return {day: input_files.logs[input_files.day].size * content.rows / total for day, content in found.items()}


def _boundaries(context: Context, day: Period, content: DaySurvey) -> Boundaries:
    documents, name = context.workspace.documents, f"{day}/boundaries-{digest(context.spec.logs.timing)}"
    with context.workspace.transaction():
        boundaries = content.boundaries(documents.get(Boundaries, name))
        documents.put(name, boundaries)
    return boundaries


def _publish(
    context: Context,
    rows: DataFrame,
    direct: Mapping[Period, Direct],
    days: Mapping[Period, DaySurvey],
    revisions: Mapping[Period, str],
) -> None:
    workspace, schema = context.workspace, Schema.of(context.spec)
    attempt = attempt_path(workspace.root / "records/days")
    places = {day: workspace.revision(day, revisions[day]).claim() for day in days}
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
                rejected=by_message(content.rejected),
                filtered=content.filtered,
                slices=slices,
            )
            if manifest.kept != content.kept:
                raise FreshrankError(
                    f"The logs of {day} had {content.kept:,} usable rows and then {manifest.kept:,}: they changed "
                    "while they were read. Run again once they are complete."
                )
            manifest.write(attempt / day / MANIFEST)
            workspace.revision(day, revisions[day]).publish(
                attempt / day, places[day], partial(require_wanted, context)
            )
    finally:
        shutil.rmtree(attempt, ignore_errors=True)


def _slices(day: Period, revision: str, shards: Mapping[ShardName, Shard]) -> list[Slice]:
    names = sorted((name for name in shards if name.day == day), key=lambda name: (name.slice, name.part))
    return [
        Slice(day=day, index=index, revision=revision, shards=[shards[name] for name in group])
        for index, group in groupby(names, key=lambda name: name.slice)
    ]
