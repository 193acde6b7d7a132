"""The two stages of a refresh, which renews what the live model looks up, and does not train it."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from freshrank.errors import FreshrankError, InputError, PermanentError
from freshrank.evaluation.results import PROBE, Probe
from freshrank.lifecycle.versions import Release, Version
from freshrank.operations.incidents import Incidents
from freshrank.operations.model_alerts import resolve_fresh_features
from freshrank.records.interface import RANK, Canary
from freshrank.settings import Settings
from freshrank.spec import Spec
from freshrank.state.bundles import open_bundle
from freshrank.state.datasets import as_extracted
from freshrank.state.releases import (
    FOR_THE_CHALLENGER,
    NEWEST,
    ReleaseLog,
    Snapshot,
    challenger_snapshot,
    fit_of,
    live_snapshot,
)
from freshrank.state.runs import Run, Versions
from freshrank.state.workspace import Workspace, open_workspace
from freshrank.storage.files import scratch
from freshrank_jobs.context import Context
from freshrank_jobs.release.rollout import rollout

log = logging.getLogger("freshrank")


def snapshot(context: Context) -> str:
    return f"{make_snapshot(context, datetime.now(UTC)).cutoff.astimezone(UTC):%Y-%m-%d %H:%M} UTC"


def release(context: Context) -> str:
    return "now" if renew(context.settings, context.spec) else "already"


def make_snapshot(context: Context, now: datetime) -> Snapshot:
    """Make the newest snapshot that suits the live model, and one for the challenger if that differs."""
    workspace, spec = context.workspace, context.spec
    if (release := ReleaseLog(workspace).live) is None:
        raise PermanentError(f"No model of {spec.name} is live. `freshrank run` makes one.")
    live, held, theirs = live_snapshot(workspace), Versions(workspace).held(), challenger_snapshot(workspace)
    if not (live or theirs):
        raise InputError(
            f"Version {release.version} has no counter, sequence or joined table, or the record of its run is lost. "
            "The next run that has any gives a model that can be refreshed."
        )
    from freshrank_jobs.extract.job import newest_snapshot

    spec = as_extracted(workspace, spec)

    def made_for(version: Release | Version, served: Snapshot) -> Snapshot:
        trained = spec if fit_of(spec) == served.fits else Run(workspace, version.run).brief_plan.spec
        return newest_snapshot(replace(context, spec=trained, day=version.day), served, now)

    made = {NEWEST: made_for(release, live)} if live else {}
    if held and theirs and not (live and live.fits == theirs.fits):
        made[FOR_THE_CHALLENGER] = made_for(held, theirs)
    for name, snapshot in made.items():
        workspace.documents.put(name, snapshot)
    return next(iter(made.values()))


def renew(settings: Settings, spec: Spec, others: Sequence[Snapshot] = ()) -> bool:
    """Put the newest suitable snapshot behind the live weights. Return False if they have it already.

    A run gives its own snapshot in `others`, and wants only a later cutoff. A refresh may also correct the live one.
    The challenger gets one too, or it would lose its canary for having older features.
    """
    versions = Versions(workspace := open_workspace(settings, spec.name))
    if held := versions.held():
        try:
            _renew(settings, spec, held, challenger_snapshot, others)
        except FreshrankError as error:
            log.warning("The challenger keeps the features that it has. %s", error)
    live = (release := ReleaseLog(workspace).live) and versions.get(release.version)
    return bool(live and _renew(settings, spec, live, live_snapshot, others))


def _renew(
    settings: Settings,
    spec: Spec,
    version: Version,
    snapshot_in: Callable[[Workspace], Snapshot | None],
    others: Sequence[Snapshot],
) -> bool:
    workspace = open_workspace(settings, spec.name)
    if (served := snapshot_in(workspace)) is None:
        return False
    made = filter(None, (workspace.documents.get(Snapshot, name) for name in (NEWEST, FOR_THE_CHALLENGER)))
    # Of two with the same cutoff, the first is taken.
    known = [*([served] if others else []), *others, *made, served]
    newest = max((each for each in known if each.fits == served.fits), key=lambda each: each.cutoff)
    if newest.blobs == served.blobs:
        return False
    releases = ReleaseLog(workspace).newest(1)
    with scratch() as folder:
        _export(settings, Run(workspace, version.run), version.number, newest, folder)
        with rollout(settings, spec, needs_registry=False) as releasing:
            now = releasing.releases.newest(1), releasing.versions.get(version.number), snapshot_in(workspace)
            if now != (releases, version, served):
                raise FreshrankError("What is live changed during this refresh, so it was not released. Refresh again.")
            releasing.put_refreshed(version, newest, folder)
    resolve_fresh_features(Incidents.of(settings, spec.name), datetime.now(UTC))
    return True


def _export(settings: Settings, run: Run, version: int, snapshot: Snapshot, folder: Path) -> None:
    from freshrank_jobs.training.served_model import from_any_copy, probe_for, sample_of
    from freshrank_models.export import export
    from freshrank_models.scorer import Scorer

    spec = run.brief_plan.spec
    (bundle := open_bundle(snapshot, run.workspace, spec)).require_within(spec.serving.most_gb)
    if bundle.signatures.columns != (before := run.require(Probe).signatures):
        raise InputError(
            f"With today's joined tables, callers of version {version} would have to send other inputs than "
            f"{', '.join(before[RANK])}. Put the tables' columns back, or let the next run make a new version."
        )
    if (ranker := from_any_copy(run, version, settings)) is None:
        raise PermanentError(f"No sound copy of version {version} is left to refresh. The next run makes a new one.")
    sample = sample_of(run.require(Probe), ranker.schema)
    export(ranker, sample, folder, bundle, Canary.of(spec))
    probe_for(bundle, sample, Scorer(ranker, folder)).write(folder / PROBE)
