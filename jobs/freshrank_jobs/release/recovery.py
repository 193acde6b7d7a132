"""Brings state that was restored from a backup up to what the model servers serve.

Going the other way would put an older model live, or one that has been rolled back since the backup.
"""

import logging
from collections.abc import Mapping

from freshrank.clients.registry import Registry
from freshrank.errors import FreshrankError
from freshrank.lifecycle.versions import Action, Release, day_of_run
from freshrank.settings import Settings
from freshrank.state.releases import ReleaseLog
from freshrank.state.versions import Versions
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
