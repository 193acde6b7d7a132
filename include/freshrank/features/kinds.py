"""Finds the class for each kind of feature that a spec can have."""

import importlib
from functools import cache

from freshrank.features.base import Feature, Setting
from freshrank.features.remembered import KeyColumn
from freshrank.features.time import RequestTime
from freshrank.spec.features import OPTIONS, Features


@cache
def feature_kinds() -> dict[str, type[Feature]]:
    """Return the classes by their keys in the spec, in the spec's order."""
    keys = [key for key in Features.model_fields if key not in OPTIONS]
    return {key: importlib.import_module(f"{__package__}.{key}").KIND for key in keys}


def features_of(section: Features, setting: Setting) -> list[Feature]:
    kinds: list[type[Feature]] = [*feature_kinds().values(), KeyColumn, RequestTime]
    return [feature for kind in kinds for feature in kind.declared_in(section, setting)]
