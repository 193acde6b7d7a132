"""Finds the specs that get a DAG."""

from dataclasses import dataclass
from pathlib import Path

from freshrank.errors import InputError
from freshrank.settings import Settings
from freshrank.spec import Spec
from freshrank.spec.loading import load_spec
from freshrank.state.opening import open_workspace
from freshrank.state.workspace import Workspace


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


def remember(settings: Settings, spec_file: Path) -> None:
    """Link the spec into the default folder, in place of any earlier one of its name."""
    link = settings.home / "pipelines" / f"{load_spec(spec_file).name}.yaml"
    if link.parent != spec_file.resolve().parent and (link.is_symlink() or not link.exists()):
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        target = spec_file.resolve()
        # A spec inside the home, such as the demo's, moves with it.
        link.symlink_to(".." / target.relative_to(settings.home) if target.is_relative_to(settings.home) else target)
