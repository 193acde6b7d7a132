"""Keeps the state, the model servers and MLflow in agreement.

MLflow's aliases and tags follow the state. State that was restored from a backup follows the servers, because going the
other way would put an older model live, or one that has been rolled back since the backup.
"""

import logging
from collections.abc import Mapping
from pathlib import Path

from freshrank.clients.registry import CHAMPION, Registry
from freshrank.clients.serving import CHALLENGER
from freshrank.errors import FreshrankError, InputError, PermanentError
from freshrank.evaluation.results import PROBE, Probe
from freshrank.lifecycle.versions import Action, Release, day_of_run
from freshrank.settings import Settings
from freshrank.state.releases import Hold, ReleaseLog
from freshrank.state.runs import Run, Versions
from freshrank.state.workspace import Workspace
from freshrank_jobs.release.folder import ServingFolder

log = logging.getLogger("freshrank")
COPIED_RELEASES = 200


def missed_releases(settings: Settings, workspace: Workspace, is_pending: bool) -> dict[int, Release]:
    """Return the releases that the serving folder knows of and the state does not."""
    folder = ServingFolder(settings)
    copies, known = folder.release_copies(workspace.name), ReleaseLog(workspace).newest(1)
    if not known:
        return {}
    ((last, live),) = known.items()
    if copies is not None:
        same_history = last not in copies or copies[last].run == live.run
        return {number: release for number, release in copies.items() if number > last and same_history}
    # Without copies, all that there is to go by is the version that has the label.
    stable = folder.entry(workspace.name).live_version
    if is_pending or stable is None or stable == live.version or not (run := folder.run_of(workspace.name, stable)):
        return {}
    # A folder that is no longer in use has an old version under the label too, so going back needs MLflow's word.
    served = Versions(workspace).get(stable)
    if (served and served.last_release) and (
        served.outcome == "rolled_back" or not _was_rolled_back(settings, workspace, live.version)
    ):
        log.warning(
            "Version %s is live, but %s names version %s. Check FRESHRANK_SERVING_FOLDER.",
            *(live.version, folder.config_file, stable),
        )
        return {}
    day, reason = day_of_run(run), "The model servers were serving it, and the stored state did not say so."
    action: Action = "rollback" if (day, stable) < (live.day, live.version) else "release"
    return {last + 1: Release(action=action, version=stable, day=day, run=run, by="freshrank", reason=reason)}


def _was_rolled_back(settings: Settings, workspace: Workspace, version: int) -> bool:
    try:
        return Registry(settings, workspace.name).tag_of(version, "outcome") == "rolled_back"
    except FreshrankError:  # A rollback must go ahead while MLflow is down.
        return False


def catch_up(workspace: Workspace, missed: Mapping[int, Release]) -> None:
    for number, release in sorted(missed.items()):
        log.warning("The stored state lacked the %s of version %s, which is added.", release.action, release.version)
        ReleaseLog(workspace).add(release, number)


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


def fetch_export(settings: Settings, workspace: Workspace, number: int, run_name: str, folder: Path) -> None:
    """Copy the model from the run's own export, or from MLflow once retention has removed that."""
    run, version = Run(workspace, run_name), Versions(workspace).get(number)
    if run.export.exists() and (probe := run.get(Probe)):
        run.export.copy_to(folder)
        probe.write(folder / PROBE)
    elif version and version.model == "removed":
        raise InputError(
            f"Retention has removed the files of version {version.number}. Pick a newer one. "
            "FRESHRANK_ROLLBACK_VERSIONS, or an alias in MLflow, keeps more of them in future."
        )
    else:
        Registry(settings, workspace.name).download(number, folder)
