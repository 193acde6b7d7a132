"""Defines the kinds of alert, and writes the messages that open and close an incident."""

from collections.abc import Sequence
from typing import Literal

from freshrank.errors import FreshrankError
from freshrank.links import airflow_link, dag_id, runbook_link
from freshrank.periods import Period
from freshrank.settings import Settings
from freshrank.state.opening import open_workspace
from freshrank.state.releases import ReleaseLog
from freshrank.storage.documents import Value

# Each is also the anchor of its runbook entry.
Kind = Literal[
    "window-at-risk",
    "late-logs",
    "rollback",
    "held",
    "task-failed",
    "window-missed",
    "failure",
    "refusal",
    "withdrawn",
    "live-quality",
    "skew",
    "stale-model",
    "stale-features",
    "not-started",
    "airflow-down",
    "state-down",
]
Level = Literal["warning", "failure", "success"]
WARNINGS: tuple[Kind, ...] = ("window-at-risk", "late-logs", "rollback", "held", "task-failed")
# PagerDuty cuts a message at 1,024 characters, and the links must survive.
LONGEST_CAUSE = 450
# An alert about more pipelines than this only counts them.
MOST_NAMED = 3


class Alert(Value):
    kind: Kind
    day: Period
    stage: str
    cause: str
    dag: str | None = None  # the retraining DAG, unless given
    airflow_run: str | None = None

    @property
    def pages(self) -> bool:
        return self.kind not in WARNINGS


class Message(Value):
    level: Level
    title: str
    body: str


def opening(settings: Settings, pipelines: Sequence[str], alert: Alert) -> Message:
    lines = {"Cause": _one_line(alert.cause)} | _facts(settings, pipelines, alert)
    return _message("failure" if alert.pages else "warning", _title(pipelines, alert), lines)


def closing(settings: Settings, pipelines: Sequence[str], alert: Alert, why: str) -> Message:
    lines = {"Resolved": _one_line(why)} | _facts(settings, pipelines, alert)
    return _message("success", f"Resolved: {_title(pipelines, alert)}", lines)


def _title(pipelines: Sequence[str], alert: Alert) -> str:
    subject = ", ".join(pipelines) if len(pipelines) <= MOST_NAMED else f"{len(pipelines)} pipelines"
    return f"{subject}, {alert.day}: {alert.kind.replace('-', ' ')}"


def _facts(settings: Settings, pipelines: Sequence[str], alert: Alert) -> dict[str, str | None]:
    live = [(f"{name}: " if pipelines[1:] else "") + _live(settings, name) for name in pipelines[:MOST_NAMED]]
    live += [f"{len(pipelines) - MOST_NAMED} more are on the Models page"] * (len(pipelines) > MOST_NAMED)
    return {
        "Stage": alert.stage,
        "Run": airflow_link(settings, alert.dag or dag_id(pipelines[0]), alert.airflow_run),
        "Runbook": runbook_link(settings, alert.kind),
        "Live": "; ".join(live),
    }


def _live(settings: Settings, name: str) -> str:
    try:
        live = ReleaseLog(open_workspace(settings, name)).live
    except (FreshrankError, OSError):  # The alert may be about this very failure.
        return "unknown"
    return f"version {live.version}, of {live.day}" if live else "nothing"


def _message(level: Level, title: str, lines: dict[str, str | None]) -> Message:
    return Message(level=level, title=title, body="\n".join(f"{k}: {v}" for k, v in lines.items() if v))


def _one_line(text: str) -> str:
    """Flatten and shorten text, so that a value from the logs cannot pose as another line of the message."""
    flat = " ".join("".join(letter if letter.isprintable() else " " for letter in text).split())
    return flat if len(flat) <= LONGEST_CAUSE else flat[: LONGEST_CAUSE - 3] + "..."
