"""Merges a pipeline's runs, overrides, refreshes and quarantines into one list, the newest first."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime
from itertools import groupby, islice
from typing import get_args

from freshrank.lifecycle.versions import Version
from freshrank.links import mlflow_link
from freshrank.pipelines import Pipeline
from freshrank.stages import RETRAINING
from freshrank.state.journal import EventKind, RunSummary, events_before, history_before
from freshrank.state.quarantine import Quarantine
from freshrank.state.releases import ReleaseLog
from freshrank.state.runs import Run, Versions

ENTRIES_A_PAGE = 20
RELEASES_SEARCHED = 500
_VERBS = {"rollback": "Rolled back to", "promote": "Promoted", "approve": "Approved", "release": "Released"}


@dataclass(frozen=True)
class Entry:
    at: datetime
    kind: str  # a run's standing, or the kind of any other entry
    title: str
    detail: str
    by: str | None = None
    links: dict[str, str] = field(default_factory=dict)
    start: str = ""  # what a run went on from
    seconds: dict[str, float] = field(default_factory=dict)  # of a run's stages
    since: datetime | None = None  # the time of the first, where it stands for several


def timeline(pipeline: Pipeline, before: datetime) -> tuple[list[Entry], datetime | None]:
    """Return a page of entries, and the time before which the next page begins, if there is one."""
    sources = [_runs(pipeline, before), _decisions(pipeline, before)]
    sources += (_events(pipeline, kind, before) for kind in get_args(EventKind))
    merged = heapq.merge(*sources, key=lambda entry: entry.at, reverse=True)
    alike = groupby(merged, lambda entry: entry.title if entry.kind == "refresh" else object())
    entries = [_folded(list(group)) for _, group in islice(alike, ENTRIES_A_PAGE + 1)]
    shown = entries[:ENTRIES_A_PAGE]
    return shown, (shown[-1].since or shown[-1].at) if entries[ENTRIES_A_PAGE:] else None


def _folded(alike: list[Entry]) -> Entry:
    newest = alike[0]
    return replace(newest, title=f"{newest.title} {len(alike)} times", since=alike[-1].at) if alike[1:] else newest


def _runs(pipeline: Pipeline, before: datetime) -> Iterator[Entry]:
    workspace = pipeline.workspace
    live = ReleaseLog(workspace).live
    for at, run in history_before(workspace, before):
        version = Versions(workspace).get(run.version) if run.version else None
        standing = "live" if live and live.version == run.version else _standing(run, version)
        title = f"Version {run.version}, of {run.day}" if run.version else f"The run for {run.day}"
        since = f" Since then: {version.reason}" if version and version.reason not in ("", run.reason) else ""
        links = Run(workspace, run.run).links(pipeline.settings) if run.run else {}
        working = {stage: seconds for stage, seconds in run.seconds.items() if "logs" not in RETRAINING[stage].needs}
        yield Entry(at, standing, title, run.reason + since, links=links, start=run.start or "", seconds=working)


def _standing(run: RunSummary, version: Version | None) -> str:
    """An override changes the version's outcome, and leaves that of its run."""
    if version is None or version.outcome == "passed":
        return run.outcome
    return "was live" if version.outcome == "promoted" else version.outcome.replace("_", " ")


def _decisions(pipeline: Pipeline, before: datetime) -> Iterator[Entry]:
    releases, entries = ReleaseLog(pipeline.workspace), []
    by_canary = [release for release in releases.newest(RELEASES_SEARCHED).values() if release.is_by_canary]
    for release in (*releases.overrides(), *by_canary):
        kind = "canary" if release.is_by_canary else "override"
        title = f"{_VERBS[release.action]} version {release.version}"
        entries.append(Entry(release.at, kind, title, release.reason, release.by))
    for decision in Quarantine(pipeline.workspace).decisions():
        title = f"{'Excluded' if decision.action == 'exclude' else 'Readmitted'} {decision.day}"
        entries.append(Entry(decision.at, "quarantine", title, decision.reason, decision.by))
    return iter(sorted((entry for entry in entries if entry.at < before), key=lambda entry: entry.at, reverse=True))


def _events(pipeline: Pipeline, kind: str, before: datetime) -> Iterator[Entry]:
    for event in events_before(pipeline.workspace, kind, before):
        page = event.mlflow_page and mlflow_link(pipeline.settings, event.mlflow_page)
        yield Entry(event.at, event.kind, event.title, event.detail, event.by, {"MLflow": page} if page else {})
