"""Finds the days whose logs have been corrected since a model learnt them."""

from collections.abc import Callable, Sequence

from freshrank.errors import DamagedError
from freshrank.lifecycle.changes import why_not_warm
from freshrank.lifecycle.datasets import DatasetVersion
from freshrank.lifecycle.plan import Plan
from freshrank.periods import Period
from freshrank.records.manifest import Manifest, Slice, delivery_of
from freshrank.spec import Spec

ReadManifest = Callable[[Period, str], Manifest]


def corrected_days(plan: Plan, spec: Spec, datasets: Sequence[DatasetVersion], read: ReadManifest) -> set[Period]:
    """Return the days in which the rows that the plan's model has learnt are no longer those of the logs.

    The first dataset is the run's own. Any other has the same logs, extracted with other settings. Manifests are read
    only for the days whose delivery has another digest.
    """
    corrected, own = set[Period](), datasets[0]
    oldest = min([*own.beyond_history, *own.unread, *own.revisions])
    for day, (settings, revision) in plan.learnt_from.items():
        dataset = next((each for each in datasets if each.settings == settings and day in each.revisions), own)
        if day not in dataset.revisions or delivery_of(dataset.revisions[day]) == delivery_of(revision):
            continue
        try:
            before = read(day, revision)
        except DamagedError:  # Retention has removed the records, so only the digests can be compared.
            corrected |= {day} if dataset.settings == settings else set()
            continue
        after = read(day, dataset.revisions[day])
        if day == oldest and _is_expiring(before, after, spec):
            continue
        if dataset.settings != settings:
            has_changed = not why_not_warm(plan.spec, spec) and _totals_differ(before, after)
        elif after.duplicates < before.duplicates and after.read_rows == before.read_rows:
            has_changed = False  # The day that those rows repeat is no longer read.
        elif spec.logs.joins and before.reader != after.reader:  # The copy that the day was joined to was not kept.
            has_changed = before.kept != after.kept or _totals_differ(before, after)
        else:
            has_changed = _learnt_rows_differ(before, after, plan)
        corrected |= {day} if has_changed else set()
    return corrected


def _learnt_rows_differ(before: Manifest, after: Manifest, plan: Plan) -> bool:
    """Rows that were added after a day's last one change none of the slices that were learnt."""
    has_sums = all(
        shard.content is not None for each in (before, after) for part in each.slices for shard in part.shards
    )
    if not has_sums and (before.kept, before.filtered, before.rejected) == (after.kept, after.filtered, after.rejected):
        return True  # Only the rows themselves can have given the delivery another digest.

    def summary(part: Slice) -> tuple[int, ...]:
        content = sum(shard.content or 0 for shard in part.shards) % 2**64
        return part.index, part.rows, content if has_sums else part.positives()

    old, new = ([summary(part) for part in each.slices if plan.coverage.has_learnt(part)] for each in (before, after))
    return old != new


def _totals_differ(before: Manifest, after: Manifest) -> bool:
    """Compare the totals that an edit which allows a warm start cannot have changed."""
    if before.read_rows != after.read_rows:
        return True
    positives = {sum(part.positives() for part in manifest.slices) for manifest in (before, after)}
    return before.kept == after.kept and len(positives) > 1


def _is_expiring(before: Manifest, after: Manifest, spec: Spec) -> bool:
    """Tell whether the day has only lost its first rows, as the oldest day of a log with a time to live does."""
    if after.kept >= before.kept or (len(before.slices) == 1 and spec.logs.by_day):
        return False
    rows = {part.index: part.rows for part in before.slices}
    # In files with other names, the row at a boundary moves to the slice before.
    return all(abs(part.rows - rows.get(part.index, 0)) <= 1 for part in after.slices[1:])
