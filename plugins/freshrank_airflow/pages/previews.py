"""Says what a button will do, and writes the request to Airflow's own API that does it.

The browser sends that request, so Airflow checks the user's permissions and keeps it in its audit log. It names the
versions that the preview showed, so it changes nothing if they have changed since.
"""

from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any

from freshrank.errors import InputError
from freshrank.lifecycle.versions import Release, Version, displaced_by
from freshrank.links import override_dag_id
from freshrank.operations.schedule import scheduled_before, span
from freshrank.periods import end_of, period_before, periods_between, shifted
from freshrank.state.quarantine import Quarantine, excluded_since
from freshrank.state.releases import Challenger
from freshrank.state.runs import Run, Versions
from freshrank_airflow.pages.overview import Overview

# So many days of a backfill may be under way, so that one without logs does not hold up the rest.
BACKFILL_RUNS_AT_ONCE = 4
MOST_PERIODS = 1000


@dataclass(frozen=True)
class Preview:
    title: str
    effects: list[str]
    dag: str
    route: str  # of Airflow's API
    body: dict[str, Any]
    needs_reason: bool = True
    suspects: list[str] = field(default_factory=list)  # the days that a rollback would quarantine
    others: list[Version] = field(default_factory=list)  # the other versions that it could go to


def rollback(overview: Overview, version: int | None) -> Preview:
    workspace, live, known = overview.workspace, overview.live, overview.fallbacks
    if not (live and (target := next((kept for kept in known if version in (None, kept.number)), None))):
        if live and live.version == version:
            raise InputError(f"Version {version} is live already, so a rollback to it would change nothing.")
        raise InputError("A rollback goes to a version that was live before and still has its files, and this is none.")
    release = Release.of(target, "rollback", by="", reason="")
    displaced = [other.number for other in displaced_by(release, Versions(workspace).once_live(since=target.day))]
    effects = [
        f"Version {target.number}, of {target.day}, goes live in place of version {live.version}, of {live.day}.",
        f"The next run goes on from version {target.number}.",
    ]
    if displaced:
        effects.append(f"These versions are marked as rolled back: {', '.join(map(str, displaced))}.")
    if held := overview.challenger:
        effects.append(f"Version {held.number}, which is held, is withdrawn.")
    effects.append(f"If version {live.version} is no longer live by then, nothing changes, and the override fails.")
    conf = {"action": "rollback", "version": target.number, "if_live": live.version}
    suspects = sorted({decision.day for decision in Quarantine(workspace).called_for_by(release)})
    others = [other for other in known if other != target]
    return _override(overview, f"Roll back to version {target.number}", effects, conf, suspects=suspects, others=others)


def approve(overview: Overview, version: int | None) -> Preview:
    held, live = _held(overview, version), overview.live
    if excluded := excluded_since(Run(overview.workspace, held.version.run)):
        raise InputError(
            f"Version {version} has learnt {excluded[0]}, which is excluded now. Reject it, or readmit that day."
        )
    instead = f" in place of version {live.version}, of {live.day}" if live else ""
    effects = [f"Version {version}, of {held.version.day}, goes live for all users{instead}."]
    effects += [f"Callers fail unless they {change}." for change in held.hold.changes]
    return _override(overview, f"Approve version {version}", effects, {"action": "approve", "version": version})


def reject(overview: Overview, version: int | None) -> Preview:
    _held(overview, version)
    effects = [f"Version {version} is taken off the servers.", "What is live stays live."]
    return _override(overview, f"Reject version {version}", effects, {"action": "reject", "version": version})


def readmit(overview: Overview, day: str) -> Preview:
    if (decision := next((entry for entry in overview.excluded if entry.day == day), None)) is None:
        raise InputError(f"{day} is not excluded, so there is nothing to readmit.")
    effects = [
        f"{day} may be learnt and held out again. It was excluded by {decision.by}: {decision.reason}.",
        "No run starts now, and what is live stays live. The next run learns the day if it is within train.history.",
    ]
    return _override(overview, f"Readmit {day}", effects, {"action": "readmit", "day": day})


def learn(overview: Overview, first: str, last: str) -> Preview:
    spec, live, now = overview.pipeline.spec, overview.live, datetime.now(UTC)
    zone, dag = spec.logs.timezone, overview.dag_id
    days = periods_between(first.strip(), last.strip() or first.strip(), spec.logs.hourly)
    if len(days) > MOST_PERIODS:
        raise InputError(
            f"That is {len(days):,} periods. Check the dates, or learn {MOST_PERIODS:,} or fewer at a time."
        )
    if days[-1] > period_before(now, zone, spec.logs.hourly):
        raise InputError(f"{days[-1]} has not ended yet in {zone}. Pick an earlier day.")
    if len(days) == 1:
        route, body = f"dags/{dag}/dagRuns", dict[str, Any](logical_date=None, conf={"day": days[0]})
    elif spec.schedule.asset:
        raise InputError("Airflow cannot backfill a DAG that an asset starts. Learn one day at a time.")
    else:
        begin, end = end_of(days[0], zone), min(end_of(shifted(days[-1], 1), zone) - timedelta(seconds=1), now)
        route, days, moment = "backfills", [], end
        while (moment := scheduled_before(spec, moment)) >= begin:
            days.insert(0, period_before(moment, zone, spec.logs.hourly))
        if not days:
            raise InputError("The schedule has had no run for any of these days. Learn one day at a time.")
        body = {"dag_id": dag, "from_date": begin.isoformat(), "to_date": end.isoformat()}
        body |= {"reprocess_behavior": "completed", "max_active_runs": BACKFILL_RUNS_AT_ONCE, "dag_run_conf": {}}
    what = f"{days[0]} to {days[-1]}" if days[1:] else days[0]
    several = f"{len(days)} runs learn the logs of {what}, the oldest first."
    effects = [several if days[1:] else f"One run learns the logs of {what}."]
    if live and days[0] < live.day:
        effects.append(f"A model of a day before {live.day} is judged and archived, since the live one is newer.")
    if not live or days[-1] >= live.day:
        effects.append("A model that passes the gate, and is not older than the live one, is released as usual.")
    if refused := [decision.day for decision in overview.excluded if decision.day in days]:
        effects.append(f"These are in quarantine, and are refused unless delivered again: {', '.join(refused[::-1])}.")
    if days[1:]:
        effects.append("A day whose scheduled run is still active is left to that run.")
    window = span(spec.schedule.window_length.total_seconds())
    effects.append(f"A run whose logs are missing waits for up to {window}. No failure pages anyone.")
    return Preview(f"Learn {what}", effects, dag, route, body, needs_reason=False)


def _held(overview: Overview, version: int | None) -> Challenger:
    if not (held := overview.challenger) or held.number != version:
        raise InputError(f"Version {version} is not held. " + (f"Version {held.number} is." if held else "None is."))
    return held


def _override(overview: Overview, title: str, effects: list[str], conf: dict[str, Any], **more: Any) -> Preview:
    dag = override_dag_id(overview.name)
    return Preview(title, effects, dag, f"dags/{dag}/dagRuns", {"logical_date": None, "conf": conf}, **more)
