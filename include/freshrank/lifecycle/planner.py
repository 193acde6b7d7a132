"""Makes a run's plan: a pure function of the records, the lineage and the quarantine."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence

from freshrank.errors import RefusedError
from freshrank.lifecycle.changes import new_features, why_not_warm
from freshrank.lifecycle.plan import Coverage, DatasetVersion, Plan, SkipReason, batch_size_for
from freshrank.lifecycle.versions import Lineage, PastRun, Unlearning
from freshrank.periods import Period, day_number
from freshrank.records.manifest import Manifest, Slice
from freshrank.spec import Holdout, Spec, days_in


def make_plan(
    spec: Spec,
    dataset: DatasetVersion,
    read_manifest: Callable[[Period, str], Manifest],
    lineage: Lineage,
    *,
    quarantined: Collection[Period] = (),
    unlearning: Unlearning | None = None,
    network_code: str | None = None,
    full_retrain: bool = False,
) -> Plan:
    """Plan the run for the dataset's day. `read_manifest` is given a day and its revision."""
    day, baseline, undated = dataset.day, lineage.baseline, dataset.undated
    unlearning = unlearning or Unlearning()
    parent = unlearning.ancestor if unlearning.days else baseline
    cold_start = _why_cold(spec, day, lineage, parent, network_code, full_retrain)
    parent = None if cold_start else parent
    inherited = parent.plan.coverage if parent else Coverage()

    manifests = _relevant_manifests(dataset, read_manifest, inherited, quarantined)
    # What has once fallen out of history stays out of that lineage. What was quarantined may come back.
    skipped: dict[Period, SkipReason] = dict(inherited.skipped)
    skipped |= {old: "history" for old in dataset.beyond_history if old in skipped or old not in inherited.learnt}
    skipped |= {part.day: "history" for part in (parent.plan.holdout if parent else ())}
    if baseline and unlearning.days:  # What cannot be read any more is lost by going back.
        skipped |= dict.fromkeys(baseline.plan.coverage.learnt.keys() - inherited.learnt.keys(), "history")
    skipped |= {period: "quarantine" for period in dataset.unread if inherited.skipped.get(period) != "history"}
    for manifest in manifests:
        if inherited.skipped.get(manifest.day) != "history":
            skipped.pop(manifest.day, None)
        if manifest.day in quarantined:
            skipped.setdefault(manifest.day, "quarantine")
        if any(map(inherited.overlaps, manifest.slices)):
            skipped.setdefault(manifest.day, "rewritten")
    slices = [part for manifest in manifests if manifest.day not in skipped for part in manifest.slices]

    held = _holdout_length(
        slices,
        spec.holdout,
        manifests[-1].kept,
        # A correction may have moved a row that the baseline has learnt to any slice of its day.
        lambda part: part.day in unlearning.days or bool(baseline and may_have_seen(baseline.plan, spec, part)),
    )
    if not held:
        raise RefusedError(
            f"The {sum(part.rows for part in slices):,} rows up to {day} leave no holdout: it takes whole slices, "
            "at most half of the rows, and none that the live model has learnt. "
            "Gather more logs, or lengthen train.history."
        )
    train, holdout = [part for part in slices[:-held] if not inherited.covers(part)], slices[-held:]
    drawn_on = {part.day for part in (*train, *holdout)}
    used = [manifest for manifest in manifests if manifest.day in drawn_on]
    coverage = inherited.plus(train, skipped, manifests)
    origins = {
        day: (dataset.settings, revision) for day, revision in dataset.revisions.items() if day in coverage.learnt
    }
    return Plan(
        spec=spec,
        network_code=network_code,
        day=day,
        baseline=baseline.as_baseline() if baseline else None,
        best_baseline=baseline.best_baseline_for_successors() if baseline else None,
        cold_start=cold_start,
        unlearnt=dict(unlearning.days),
        ancestor=parent.as_baseline() if parent and unlearning.days else None,
        new_features=new_features(parent.plan.spec, spec) if parent else [],
        last_cold_start=day if cold_start else lineage.last_cold_start(day),
        train=train,
        holdout=holdout,
        coverage=coverage.model_copy(update={"origins": (parent.plan.learnt_from if parent else {}) | origins}),
        batch_size=spec.train.batch_size or batch_size_for(sum(part.rows for part in train)),
        rows_read=sum(manifest.read_rows for manifest in used) + sum(undated.values()),
        table_versions=dataset.table_versions,
        notes=dataset.notes,
        snapshot=dataset.snapshot,
        snapshot_cutoff=dataset.snapshot_cutoff,
        joined_tables=dataset.joined_tables,
        rows_filtered=sum(manifest.filtered for manifest in used),
        rows_duplicated=sum(manifest.duplicates for manifest in used),
        rows_rejected=sum((Counter(manifest.rejected) for manifest in used), Counter(undated)),
    )


def _relevant_manifests(
    dataset: DatasetVersion,
    read_manifest: Callable[[Period, str], Manifest],
    inherited: Coverage,
    quarantined: Collection[Period],
) -> list[Manifest]:
    """Read only the manifests that can change the plan, oldest first, so that a long history costs nothing.

    A day that the parent has learnt completely matters in two ways: the holdout stops at it, and its rows count towards
    the holdout's limit of half the rows. So such days are read from the newest, until they outweigh the others.
    """
    complete = {day for day, revision in dataset.revisions.items() if inherited.complete.get(day) == revision}
    complete -= {*inherited.skipped, *quarantined}
    manifests = [read_manifest(day, revision) for day, revision in dataset.revisions.items() if day not in complete]
    lacking = sum(manifest.kept for manifest in manifests) + 1
    for day in sorted(complete, reverse=True):
        if lacking <= 0:
            break
        manifests.append(read_manifest(day, dataset.revisions[day]))
        lacking -= manifests[-1].kept
    return sorted(manifests, key=lambda manifest: manifest.day)


def _why_cold(
    spec: Spec, day: Period, lineage: Lineage, parent: PastRun | None, network_code: str | None, asked: bool
) -> str | None:
    if lineage.baseline is None:
        return "there is no earlier model"
    if parent is None:
        return "no checkpoint is left from before the wrong rows"
    if parent.checkpoint_loss:
        return f"the checkpoint of version {parent.version.number} {parent.checkpoint_loss}"
    earlier = parent.plan
    if changed := why_not_warm(earlier.spec, spec) + ["the network's code"] * (earlier.network_code != network_code):
        return f"{' and '.join(changed)} changed since version {parent.version.number}"
    if asked:
        return "a full retrain was asked for"
    every = spec.train.full_every
    if every and day_number(day) - day_number(lineage.last_cold_start(day)) >= days_in(every):
        return f"a full retrain is due every {every}"
    return None


def may_have_seen(plan: Plan, spec: Spec, part: Slice) -> bool:
    if plan.spec.logs.timing == spec.logs.timing:
        return plan.coverage.has_learnt(part) or plan.coverage.overlaps(part)
    # Its slices were cut otherwise, so only dates can be compared.
    return part.day[:10] <= max(plan.coverage.learnt)[:10]


def _holdout_length(slices: Sequence[Slice], wanted: Holdout, day_rows: int, seen: Callable[[Slice], bool]) -> int:
    """Count the newest slices to hold out: never most of the rows, and none that the baseline has learnt."""
    limit = sum(part.rows for part in slices) / 2
    length = rows = known = positives = 0
    for part in reversed(slices):
        enough_of_each = min(positives, known - positives) >= wanted.min_positives
        # Slices are only about equal, so the share is met to the nearest slice. The floors are met in full.
        if enough_of_each and known >= wanted.min_rows and rows + part.rows / 2 >= wanted.fraction * day_rows:
            break
        if rows + part.rows > limit or seen(part):
            break
        length, rows = length + 1, rows + part.rows
        known, positives = known + part.known(), positives + part.positives()
    return length
