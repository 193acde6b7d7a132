"""Finds the specs that get a DAG."""

from dataclasses import dataclass
from pathlib import Path

from freshrank import __version__
from freshrank.commands import Command
from freshrank.errors import InputError
from freshrank.settings import Settings
from freshrank.spec import Spec
from freshrank.spec.loading import load_spec
from freshrank.state.workspace import Catalog, Workspace, open_workspace, store_spec

# The workspace for what belongs to no one pipeline.
SHARED = ".airflow"
_CATALOG = "catalog"


@dataclass(frozen=True)
class Pipeline:
    file: Path
    spec: Spec
    settings: Settings

    @property
    def workspace(self) -> Workspace:
        return open_workspace(self.settings, self.spec.name)


def find_pipelines(settings: Settings) -> tuple[list[Pipeline], list[str]]:
    """Return the valid pipelines, and an error message for each invalid spec, which does not affect the others."""
    root, problems = settings.pipelines, []
    found: dict[str, Pipeline] = {}
    is_spec = root.is_file() or root.suffix in (".yaml", ".yml")
    for file in [root] if is_spec else sorted([*root.glob("*.yaml"), *root.glob("*.yml")]):
        try:
            spec = load_spec(file)
            if spec.name in found:
                raise InputError(f"{file}: the name {spec.name!r} is taken by {found[spec.name].file}. Pick another.")
        except InputError as error:
            problems.append(str(error))
        else:
            found[spec.name] = Pipeline(file, spec, settings)
    return list(found.values()), problems


def require_pipelines(settings: Settings) -> tuple[list[Pipeline], list[str]]:
    """Do the same, but refuse a folder that was named and has no spec. It is most likely not mounted here."""
    pipelines, problems = find_pipelines(settings)
    if not (pipelines or problems or settings.pipelines == settings.home / "pipelines"):
        raise InputError(
            f"There is no spec in {settings.pipelines}. Check FRESHRANK_PIPELINES or the factory's `specs`, and that "
            "the folder is mounted for every process that parses DAGs or runs tasks."
        )
    return pipelines, problems


def record_catalog(settings: Settings) -> None:
    pipelines, problems = require_pipelines(settings)
    catalog = Catalog(specs={str(each.file): each.spec for each in pipelines}, problems=problems)
    open_workspace(settings, SHARED).documents.put(_CATALOG, catalog)


def known_pipelines(settings: Settings) -> tuple[list[Pipeline], list[str]]:
    """Find the pipelines from outside a task. Without their folder, take those that a task last recorded."""
    if settings.pipelines.exists():
        return find_pipelines(settings)
    if (catalog := open_workspace(settings, SHARED).documents.get(Catalog, _CATALOG)) is None:
        return [], []
    return [Pipeline(Path(file), spec, settings) for file, spec in catalog.specs.items()], catalog.problems


def remote_arguments(pipeline: Pipeline, command: Command) -> list[str]:
    """Store the spec, and return the arguments with which another machine runs the command on it."""
    stored = f"{pipeline.spec.name}/{store_spec(pipeline.workspace, pipeline.spec)}"
    return [f"--version={__version__}", f"--spec={stored}", command.module, *command.arguments]


def remember(settings: Settings, spec_file: Path) -> None:
    """Link the spec into the default folder, in place of any earlier one of its name."""
    link = settings.home / "pipelines" / f"{load_spec(spec_file).name}.yaml"
    if link.parent != spec_file.resolve().parent and (link.is_symlink() or not link.exists()):
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        target = spec_file.resolve()
        # A spec inside the home, such as the demo's, moves with it.
        link.symlink_to(".." / target.relative_to(settings.home) if target.is_relative_to(settings.home) else target)
