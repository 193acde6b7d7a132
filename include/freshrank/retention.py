"""Removes old records, checkpoints and abandoned attempts. Run history, and the models in MLflow, stay."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path

from freshrank.bulk import sweep
from freshrank.ledger import Ledger
from freshrank.records.manifest import MANIFEST
from freshrank.remote import Location
from freshrank.runs import Retirement, Run
from freshrank.window import Window
from freshrank.workspace import Workspace


def tidy(workspace: Workspace, retention: timedelta, longest_task: timedelta, now: datetime) -> list[Location]:
    """Returns what was removed."""
    oldest = (now - retention).timestamp()
    given_up = (now - max(2 * longest_task, timedelta(days=1))).timestamp()
    doomed = list(_abandoned(workspace, given_up))
    # Under this lock, no rollback can make an old run live while its fate is being settled.
    with workspace.lock("release"):
        runs = [Run(workspace, path.parent.name) for path in sorted(workspace.runs.glob("*/plan.json"))]
        recent = [run for run in runs if run.plan_file.stat().st_mtime >= oldest]
        needed = _needed_runs(workspace, recent)
        for run in runs:
            heavy = [path for path in (run.checkpoint, run.export, run.progress) if path.exists()]
            if heavy and run.name not in needed:
                if run.registration_file.exists():
                    Retirement(at=now).write(run.retirement_file)
                doomed += heavy
        doomed += _unneeded_records(workspace, recent, oldest)
        doomed += [path for path in workspace.rejected.glob("[0-9]*") if path.stat().st_mtime < oldest]
        # Renamed first, so that nothing is ever seen half removed. The next run removes what a crash leaves.
        aside = [path.rename(path.with_name(f".attempt-{uuid.uuid4().hex[:12]}")) for path in doomed]
    for path in aside:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    return [*doomed, *sweep(workspace, given_up)]


def _needed_runs(workspace: Workspace, recent: list[Run]) -> set[str]:
    ledger = Ledger.read(workspace)
    standing = [Run(workspace, change.run) for change in (ledger.live, *ledger.fallbacks()[:1]) if change]
    unfinished = [run for run in recent if not run.outcome_file.exists()]
    opponents = (other for run in (*standing, *unfinished) for other in (run.plan.rival, run.plan.anchor))
    return {run.name for run in (*standing, *recent)} | {other.run for other in opponents if other}


def _unneeded_records(workspace: Workspace, recent: list[Run], oldest: float) -> list[Path]:
    """The next run reads at most the days of the newest window, and its own."""
    written = {path: path.stat().st_mtime for path in workspace.windows.glob("[0-9]*.json")}
    newest = sorted(written, key=lambda path: (path.stem.rpartition("-")[0], written[path]))[-1:]
    windows = [Window.read(path) for path in written if path in newest or written[path] >= oldest]
    needed = {workspace.revision(*entry) for window in windows for entry in window.revisions.items()}
    unfinished = (run.plan for run in recent if not run.outcome_file.exists())
    needed |= {workspace.revision(s.day, s.revision) for plan in unfinished for s in (*plan.train, *plan.holdout)}
    manifests = sorted(workspace.records.glob(f"[0-9]*/[!.]*/{MANIFEST}"))
    return [path.parent for path in manifests if path.parent not in needed and path.stat().st_mtime < oldest]


def _abandoned(workspace: Workspace, oldest: float) -> Iterator[Path]:
    for depth in ("*", "*/[!.]*"):
        for path in list(workspace.root.glob(f"{depth}/.attempt-*")):
            with suppress(FileNotFoundError):  # It has just been published.
                if all(each.stat().st_mtime < oldest for each in (path, *path.rglob("*"))):
                    yield path
