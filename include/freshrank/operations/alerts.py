"""The kinds of alert, the messages that open and close an incident, and their delivery.

A target's URL holds its secret, so it is never logged or stored.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import httpx
from tenacity import Retrying, retry_if_result, stop_after_attempt, stop_after_delay, wait_exponential

from freshrank.errors import FreshrankError, InputError
from freshrank.links import airflow_link, dag_id, runbook_link
from freshrank.periods import Period
from freshrank.settings import Settings
from freshrank.state.releases import ReleaseLog
from freshrank.state.workspace import open_workspace
from freshrank.storage.documents import Value, digest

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
log = logging.getLogger("freshrank")
# Airflow's DAG processor ends a callback after 50 seconds.
RETRIES: dict[str, Any] = {"stop": stop_after_attempt(4) | stop_after_delay(10), "wait": wait_exponential()}
PAGERDUTY = {"us": "https://events.pagerduty.com/v2/enqueue", "eu": "https://events.eu.pagerduty.com/v2/enqueue"}
OPSGENIE = {"us": "https://api.opsgenie.com/v2/alerts", "eu": "https://api.eu.opsgenie.com/v2/alerts"}
PAGERDUTY_SUMMARY_BYTES = 1024
TIMEOUT_SECONDS = 4


class Alert(Value):
    kind: Kind
    day: Period
    stage: str
    cause: str
    dag: str | None = None  # the retraining DAG, unless given
    airflow_run: str | None = None
    version: int | None = None  # the one that is held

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


@dataclass(frozen=True)
class Target:
    number: int
    url: str = field(repr=False)

    @property
    def name(self) -> str:
        return digest(self.url)

    def check(self) -> None:
        self._service()

    def send(self, incident: str, message: Message, patiently: bool = True) -> bool:
        try:
            service = self._service()
        except InputError as error:
            log.error("%s", error)
            return False
        retrying = Retrying(
            retry=retry_if_result(lambda sent: patiently and not sent), retry_error_callback=lambda _: False, **RETRIES
        )
        sent = bool(retrying(send_once, service, incident, message))
        if not sent:
            log.error("Target %s of FRESHRANK_ALERTS did not take this alert: %s", self.number, message.title)
        return sent

    def _service(self) -> Any:
        import apprise

        # A webhook's redirect would be followed by a GET without the alert, and look like a delivery.
        asset = apprise.AppriseAsset(app_id="freshrank", app_desc="freshrank", http_redirects=False)
        apprise_log = logging.getLogger("apprise")
        apprise_log.disabled = True  # It logs a URL that it cannot parse, secret and all.
        service, apprise_log.disabled = apprise.Apprise.instantiate(self.url, asset=asset), False
        if service is None:
            raise InputError(
                f"Target {self.number} of FRESHRANK_ALERTS is not a URL that Apprise knows. "
                "Write a webhook as json://HOST/PATH; docs/alerts.md has the others."
            )
        return service


def targets(settings: Settings) -> list[Target]:
    return [Target(number, url) for number, url in enumerate(settings.alerts.get_secret_value().split(), 1)]


def send_once(service: Any, incident: str, message: Message) -> bool:
    """Send one message, so that each service pairs an alert with its resolution and takes it within its limits.

    `service` is the target's URL as Apprise has parsed it. Apprise also sends, except where it cannot resolve an alert.
    """
    match type(service).__name__:
        case "NotifyPagerDuty":  # The Apprise of Airflow's constraints sends no key, and would page for a resolution.
            return _post(PAGERDUTY[service.region_name], _pagerduty_event(service, incident, message), {})
        case "NotifyOpsgenie" if message.level == "success":  # Apprise closes only what the same process has opened.
            url = f"{OPSGENIE[service.region_name]}/{incident}/close?identifierType=alias"
            return _post(url, {"note": message.body}, {"Authorization": f"GenieKey {service.apikey}"})
        case "NotifyOpsgenie":
            service.alias = incident
        case "NotifySplunk":
            service.entity_id = incident
        case "NotifyJSON":
            service.payload_extras["incident"] = incident
    return bool(service.notify(message.body, message.title, message.level, body_format="text"))


def _pagerduty_event(service: Any, incident: str, message: Message) -> dict[str, object]:
    event = {"routing_key": service.integration_key, "dedup_key": incident}
    if message.level == "success":
        return event | {"event_action": "resolve"}
    payload = {
        "summary": f"{message.title}\n{message.body}".encode()[:PAGERDUTY_SUMMARY_BYTES].decode(errors="ignore"),
        "severity": service.severity or ("critical" if message.level == "failure" else "warning"),
        "source": service.source,
        "component": service.component,
        "group": service.group,
        "class": service.class_id,
        "custom_details": dict(line.split(": ", 1) for line in message.body.splitlines() if ": " in line)
        | service.details,
    }
    filled = {name: value for name, value in payload.items() if value}
    links = [{"href": service.click}] if service.click else []
    return event | {"event_action": "trigger", "payload": filled, "links": links}


def _post(url: str, body: object, headers: dict[str, str]) -> bool:
    try:
        return httpx.post(url, json=body, headers=headers, timeout=TIMEOUT_SECONDS).is_success
    except httpx.HTTPError:
        return False
