"""Finds the specs that get a DAG."""

import logging
from dataclasses import dataclass
from pathlib import Path

from freshrank.errors import InputError
from freshrank.settings import Settings
from freshrank.spec import Spec
from freshrank.spec_file import load_spec

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Pipeline:
    file: Path
    spec: Spec
    settings: Settings


def find_pipelines(settings: Settings) -> list[Pipeline]:
    """A spec that cannot be used is logged and left out, so that it does not take the other DAGs with it."""
    root = settings.pipelines
    found: dict[str, Pipeline] = {}
    for file in sorted([*root.glob("*.yaml"), *root.glob("*.yml")]) if root.is_dir() else [root]:
        try:
            spec = load_spec(file)
            if spec.name in found:
                raise InputError(f"{file}: the name {spec.name!r} is taken by {found[spec.name].file}. Pick another.")
        except InputError as error:
            log.error("No DAG was made: %s", error)
        else:
            found[spec.name] = Pipeline(file, spec, settings)
    return list(found.values())
