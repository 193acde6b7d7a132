"""Compares each new day with recent ones, quarantines those that fail, and stops the run if its own is among them."""

from collections.abc import Collection, Sequence

import numpy as np
import pyarrow as pa

from freshrank.data_checks import VOLUME_FALL, DataReport, Profile, Spread, findings
from freshrank.features.keys import value_keys
from freshrank.lifecycle.plan import DatasetVersion
from freshrank.lifecycle.quarantine import Decision, refuse_if_excluded
from freshrank.periods import Period, day_number, shifted
from freshrank.records.key_counts import KeyCounts, merge_counts
from freshrank.records.manifest import Manifest, Moments, Records, sample_of
from freshrank.records.schema import Schema
from freshrank.records.shards import key_counts
from freshrank.spec import DataCheck, Spec
from freshrank.state.datasets import RECENT_DAYS, DataReports
from freshrank.state.quarantine import Quarantine
from freshrank.state.workspace import Workspace
from freshrank_jobs.context import Context


def check(context: Context) -> str:
    refuse_if_excluded(context.day, check_days(context.workspace, context.spec, context.dataset()))
    return context.source


def check_days(workspace: Workspace, spec: Spec, dataset: DatasetVersion) -> dict[Period, Decision]:
    """Check each revision of a day once, and return the exclusions that are in force."""
    reports, quarantine = DataReports(workspace, dataset.settings), Quarantine(workspace)
    excluded = quarantine.review(dataset)
    readmitted = {decision.day for decision in quarantine.decisions() if decision.action == "readmit"}
    for day in sorted(reports.unchecked(dataset.revisions) | {dataset.day} & dataset.revisions.keys()):
        report = reports.of(day, dataset.revisions[day]) or _report(workspace, spec, dataset, day, excluded)
        with workspace.transaction():
            reports.add(report)
            if report.failed and (day == dataset.day or day not in readmitted):
                excluded = quarantine.review(dataset, [_exclusion(report, dataset.settings)])
    return excluded


def _report(
    workspace: Workspace, spec: Spec, dataset: DatasetVersion, day: Period, excluded: Collection[Period]
) -> DataReport:
    recent = DataReports(workspace, dataset.settings).recent(day, dataset.revisions, excluded)
    judged = day == dataset.day or any(other.judged for other in recent)
    manifest = workspace.manifest(day, dataset.revisions[day])
    is_recent = judged or day_number(dataset.day) - day_number(day) <= RECENT_DAYS
    figures = profile(workspace.records, manifest, _seen(workspace, dataset, manifest, excluded) if is_recent else [])
    results = findings(figures, [other.profile for other in recent if judged], spec.checks.ignore)
    return DataReport(day=day, revision=manifest.revision, profile=figures, judged=judged, findings=results)


def _seen(workspace: Workspace, dataset: DatasetVersion, day: Manifest, excluded: Collection[Period]) -> list[Manifest]:
    """Return the periods whose values count as seen, the newest first."""
    earlier = sorted((other for other in dataset.revisions if other < day.day and other not in excluded), reverse=True)
    manifests = (workspace.manifest(other, dataset.revisions[other]) for other in earlier[:RECENT_DAYS])
    last = next(manifests, None)
    # More is unseen after a gap or a thin day, and a refusal for that would widen the gap.
    if last is None or last.day != shifted(day.day, -1) or not last.kept or last.kept * VOLUME_FALL < day.kept:
        return []
    return [last, *manifests]


def _exclusion(report: DataReport, settings: str) -> Decision:
    first, *others = report.failed
    return Decision(
        day=report.day,
        revision=report.revision,
        # Another way of reading the logs may make their rows usable, and then they are checked again.
        settings=None if first.check in ("rejected", "biased", "copies") else settings,
        action="exclude",
        by=f"the data check `{first.check}`",
        reason=first.detail + (f"; {len(others)} more failed too" if others else ""),
    )


def profile(records: Records, day: Manifest, before: Sequence[Manifest]) -> Profile:
    """Compute a day's statistics, at a cost that does not grow with its size.

    `before` has the periods whose values count as seen, the newest first.
    """
    shards, schema, rows = [shard for part in day.slices for shard in part.shards], day.columns, day.kept
    if not rows:
        return Profile(rows=0, rejected=day.rejected)
    moments = Moments.merge(shard.moments for shard in shards)
    keyed = [feature.name for feature in (*schema.singles, *schema.lists) if feature.is_logged]
    missing = dict(zip(keyed, np.sum([shard.missing for shard in shards], 0), strict=True))
    # A dense feature is missing if its first number is.
    missing |= {name: rows - moments.count[start] for name, start in schema.number_starts.items()}
    drifting = {name: schema.number_starts[name] for name in _checked(schema, "drift")}
    labels = {
        name: (sum(part.positives(at) for part in day.slices), sum(part.known(at) for part in day.slices))
        for at, name in enumerate(schema.labels)
    }
    return Profile(
        rows=rows,
        rejected=day.rejected,
        rejected_labels=day.rejected_labels,
        suspected_copies=day.suspected_copies,
        rates={name: positives / known for name, (positives, known) in labels.items() if known},
        unknown={name: 1 - known / rows for name, (_, known) in labels.items()},
        missing={name: missing[name] / rows for name in _checked(schema, "missing") if name not in day.as_served},
        unseen=_unseen(records, day, before) if before else {},
        numbers={name: Spread.of(moments, at) for name, at in drifting.items() if moments.count[at]},
    )


def _checked(schema: Schema, check: DataCheck) -> list[str]:
    return [column for column, feature in schema.logged.items() if check in feature.CHECKS]


def _unseen(records: Records, day: Manifest, before: Sequence[Manifest]) -> dict[str, float]:
    schema, today, last = day.columns, _some_counts(records, [day]), _some_counts(records, before[:1])
    earlier = merge_counts([last, _some_counts(records, before[1:])])
    # A key that is newer than the served table has a missing value, which the first days may not have had.
    seen = np.concatenate([earlier.keys, *(value_keys(name, pa.array([""])) for name in day.as_served)])
    total = np.bincount(today.fields, today.counts, schema.fields)
    new = np.bincount(today.fields, today.counts * ~np.isin(today.keys, seen), schema.fields)
    values = np.maximum(*(np.bincount(counts.fields, minlength=schema.fields) for counts in (today, last)))
    named = [(schema.field_of[name], name) for name in _checked(schema, "unseen")]
    # A column that has one value all day, such as the month, is expected to change it.
    return {name: new[at] / total[at] for at, name in named if total[at] and values[at] > 1}


def _some_counts(records: Records, days: Sequence[Manifest]) -> KeyCounts:
    parts = sample_of([part for day in days for part in day.slices])
    for part in parts:
        part.verify(records)
    return merge_counts(key_counts(records, parts))
