"""Finds the class for each kind of feature that a spec can have."""

import importlib
from functools import cache

from freshrank.features.base import Feature
from freshrank.spec.features import Features


@cache
def feature_kinds() -> dict[str, type[Feature]]:
    """Return the classes by their keys in the spec, in the spec's order."""
    keys = [key for key in Features.model_fields if key != "training_only"]
    return {key: importlib.import_module(f"{__package__}.{key}").KIND for key in keys}


def features_of(section: Features) -> list[Feature]:
    return [feature for kind in feature_kinds().values() for feature in kind.declared_in(section)]
