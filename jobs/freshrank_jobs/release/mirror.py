"""Makes MLflow's aliases and tags follow the state."""

from freshrank.clients.registry import CHAMPION, Registry
from freshrank.clients.serving import CHALLENGER
from freshrank.errors import InputError, PermanentError
from freshrank.state.holds import Hold
from freshrank.state.releases import ReleaseLog
from freshrank.state.runs import Run
from freshrank.state.versions import Versions
from freshrank.state.workspace import Workspace


def require_same_pipeline(workspace: Workspace, registry: Registry) -> None:
    """Refuse a registry and a state that do not belong together, since each would take the other for a first run."""
    if live := ReleaseLog(workspace).live:
        # A person may have deleted the live version in MLflow's UI, and that stops nothing.
        if not registry.has_versions() or registry.tag_of(live.version, "run") not in (None, live.run):
            raise PermanentError(
                f"Version {live.version} is live, and the registry does not have it. Set FRESHRANK_MLFLOW_URI to the "
                "registry that it was released from, or give the pipeline a new name."
            )
    elif (champion := registry.champion()) and not Versions(workspace).get(champion):
        raise unknown_version(workspace, champion)


def unknown_version(workspace: Workspace, version: int) -> InputError:
    return InputError(
        f"Version {version} of {workspace.name} is live, and the state at {workspace.database.address} knows of no "
        "release. Set FRESHRANK_STORAGE and FRESHRANK_DATABASE_URL as they were when it was released, or restore them "
        "from a backup."
    )


def move_alias(workspace: Workspace, registry: Registry, version: int | None, alias: str = CHAMPION) -> None:
    wanted = version if version and registry.tag_of(version, "run") is not None else None
    if registry.aliases().get(alias) != wanted:
        with workspace.transaction():  # It raises if this process has lost its lease.
            pass
        registry.set_alias(alias, wanted)


def mirror_state(workspace: Workspace, registry: Registry) -> None:
    require_same_pipeline(workspace, registry)
    live, versions = ReleaseLog(workspace).live, Versions(workspace)
    move_alias(workspace, registry, live.version if live else None)
    registry.mark_live(live.version if live else None)
    held, aliased = versions.held(), versions.get(registry.aliases().get(CHALLENGER, 0))
    if held or (aliased and Run(workspace, aliased.run).has(Hold)):  # Otherwise a person has set that alias.
        move_alias(workspace, registry, held.number if held else None, CHALLENGER)
    for version in versions.unmirrored():
        registry.record_outcome(version.number, version.outcome, version.reason)
        versions.mark_mirrored(version)
