"""Tells what has changed since a model was trained: edits to the spec, and corrections to the logs."""

import importlib.util
from collections.abc import Callable, Sequence
from pathlib import Path

from freshrank.errors import DamagedError, InputError
from freshrank.lifecycle.plan import DatasetVersion, Plan
from freshrank.periods import Period
from freshrank.records.manifest import Manifest, Slice, delivery_of
from freshrank.records.schema import Schema
from freshrank.spec import Model, Spec
from freshrank.storage.documents import digest

ReadManifest = Callable[[Period, str], Manifest]


def new_features(before: Spec, after: Spec) -> list[str]:
    """Name the features that the earlier spec lacks, or means something else by."""
    earlier = _features(before)
    return [name for name, meaning in _features(after).items() if earlier.get(name) != meaning]


def untouched_history(before: Spec, after: Spec) -> list[str]:
    """Name the counters and sequences that can go on from what was counted before the edit."""
    touched = new_features(before, after)
    same_rows = before.logs.timing == after.logs.timing and _joins_agree(before, after)
    return [name for name in after.features.history_keys if same_rows and name not in touched]


def has_other_inputs(before: Spec, after: Spec) -> bool:
    """Tell whether a model of the earlier spec needs records of its own to score the same rows."""
    schemas = (Schema.of(spec).model_dump_json() for spec in (before, after))
    return len(set(schemas)) > 1 or bool(new_features(before, after)) or not _joins_agree(before, after)


def why_not_warm(before: Spec, after: Spec) -> list[str]:
    """Name the changes after which the weights mean nothing."""
    old, new = _meaning(before), _meaning(after)
    changed = [name for name in new if new[name] != old[name]]
    changed += ["the joins"] * (not _joins_agree(before, after))
    # Nothing tells which of a custom network's weights belong to which feature.
    is_opaque = after.model.kind == "custom" and _seen(before) != _seen(after)
    return changed + ["the features"] * (is_opaque or len(new_features(before, after)) == len(_features(after)))


def learns_otherwise(before: Spec, after: Spec) -> bool:
    """Tell whether the edit could by itself make a model worse."""
    # The precision of the arithmetic is no part of it, and by default follows the processor anyway.
    trained = before.train.model_copy(update={"mixed_precision": after.train.mixed_precision})
    return has_other_inputs(before, after) or (trained, before.table) != (after.train, after.table)


def is_same_recipe(before: Spec, after: Spec) -> bool:
    """Tell whether two models differ only in the days that they have learnt."""
    return not (learns_otherwise(before, after) or why_not_warm(before, after))


def network_code(model: Model) -> str | None:
    """Return a digest of a custom network's module. Weights belong to their code, so an edit must start afresh."""
    if model.network is None:
        return None
    module = model.network.partition(":")[0]
    try:
        source = importlib.util.find_spec(module)
    except ImportError:
        source = None
    if source is None or source.origin is None or not source.has_location:
        raise InputError(f"model.network: there is no module {module!r}. Install it, or put its folder on PYTHONPATH.")
    return digest(Path(source.origin).read_bytes())


def _features(spec: Spec) -> dict[str, object]:
    schema = Schema.of(spec)
    return {
        feature.name: (
            feature,
            [spec.logs.definition(column) for column in feature.sources],
            _labels(spec) if feature in schema.from_history else None,
        )
        for feature in schema.all
    }


def _seen(spec: Spec) -> list[object]:
    """List the features that the network gets, in order."""
    return [meaning for name, meaning in _features(spec).items() if name not in Schema.of(spec).wide_only]


def _labels(spec: Spec) -> list[tuple[str, list[str]]]:
    return [(name, spec.logs.definition(source)) for name, source in spec.labels.items()]


def _meaning(spec: Spec) -> dict[str, object]:
    logs = spec.logs
    return {
        "the labels": _labels(spec),
        "the weight": logs.definition(spec.weight or ""),
        "the logs' columns": logs.columns,
        "the model": spec.model,
        "the logs' time settings or query": (logs.timing, logs.definition(logs.time or "")),
    }


def _joins_agree(before: Spec, after: Spec) -> bool:
    """Tell whether joins were only added, or only removed, so that the others' columns mean what they did."""
    fewer, more = sorted(([(j.key, j.columns) for j in spec.logs.joins] for spec in (before, after)), key=len)
    remaining = iter(more)
    return all(join in remaining for join in fewer)


def corrected_days(plan: Plan, spec: Spec, datasets: Sequence[DatasetVersion], read: ReadManifest) -> set[Period]:
    """Return the days in which the rows that the plan's model has learnt are no longer those of the logs.

    The first dataset is the run's own. Any other has the same logs, extracted with other settings. Manifests are read
    only for the days whose delivery has another digest.
    """
    corrected, current = set[Period](), datasets[0]
    oldest = min([*current.beyond_history, *current.unread, *current.revisions])
    for day, (settings, revision) in plan.learnt_from.items():
        dataset = next((other for other in datasets if other.settings == settings and day in other.revisions), current)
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
        shard.content is not None for manifest in (before, after) for part in manifest.slices for shard in part.shards
    )
    if not has_sums and (before.kept, before.filtered, before.rejected) == (after.kept, after.filtered, after.rejected):
        return True  # Only the rows themselves can have given the delivery another digest.

    def summary(part: Slice) -> tuple[int, ...]:
        content = sum(shard.content or 0 for shard in part.shards) % 2**64
        return part.index, part.rows, content if has_sums else part.positives()

    old, new = (
        [summary(part) for part in manifest.slices if plan.coverage.has_learnt(part)] for manifest in (before, after)
    )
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
