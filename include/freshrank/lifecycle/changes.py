"""Tells what an edit to the spec means for a model that was trained before it."""

import importlib.util
from pathlib import Path

from freshrank.errors import InputError
from freshrank.records.schema import Schema
from freshrank.spec import Model, Spec
from freshrank.storage.documents import digest


def new_features(before: Spec, after: Spec) -> list[str]:
    """Name the features that the earlier spec lacks, or means something else by."""
    theirs = _features(before)
    return [name for name, meaning in _features(after).items() if theirs.get(name) != meaning]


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
    theirs, ours = _meaning(before), _meaning(after)
    changed = [name for name in ours if ours[name] != theirs[name]]
    changed += ["the joins"] * (not _joins_agree(before, after))
    # Nothing tells which of a custom network's weights belong to which feature.
    is_opaque = after.model.kind == "custom" and _seen(before) != _seen(after)
    return changed + ["the features"] * (is_opaque or len(new_features(before, after)) == len(_features(after)))


def learns_otherwise(before: Spec, after: Spec) -> bool:
    """Tell whether the edit could by itself make a model worse."""
    return has_other_inputs(before, after) or (before.train, before.table) != (after.train, after.table)


def is_same_recipe(before: Spec, after: Spec) -> bool:
    """Tell whether two models differ only in the days that they have learnt."""
    return not (learns_otherwise(before, after) or why_not_warm(before, after))


def network_code(model: Model) -> str | None:
    """Return a digest of a custom network's module. Weights belong to their code, so an edit must start afresh."""
    if model.network is None:
        return None
    module = model.network.partition(":")[0]
    try:
        found = importlib.util.find_spec(module)
    except ImportError:
        found = None
    if found is None or found.origin is None or not found.has_location:
        raise InputError(f"model.network: there is no module {module!r}. Install it, or put its folder on PYTHONPATH.")
    return digest(Path(found.origin).read_bytes())


def _features(spec: Spec) -> dict[str, object]:
    schema = Schema.of(spec)
    return {
        feature.name: (
            feature,
            [spec.logs.definition(column) for column in feature.sources],
            _labels(spec) if feature in schema.remembered else None,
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
