"""Sends one message, so that each service pairs an alert with its resolution and takes it within its limits.

`service` is the target's URL as Apprise has parsed it. Apprise also sends, except where it cannot resolve an alert.
"""

from typing import Any

import httpx

from freshrank.operations.alerts.messages import Message

PAGERDUTY = {"us": "https://events.pagerduty.com/v2/enqueue", "eu": "https://events.eu.pagerduty.com/v2/enqueue"}
OPSGENIE = {"us": "https://api.opsgenie.com/v2/alerts", "eu": "https://api.eu.opsgenie.com/v2/alerts"}
PAGERDUTY_SUMMARY_BYTES = 1024
TIMEOUT_SECONDS = 4


def send_once(service: Any, incident: str, message: Message) -> bool:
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
    given = {name: value for name, value in payload.items() if value}
    return event | {
        "event_action": "trigger",
        "payload": given,
        "links": [{"href": service.click}] * bool(service.click),
    }


def _post(url: str, body: object, headers: dict[str, str]) -> bool:
    try:
        return httpx.post(url, json=body, headers=headers, timeout=TIMEOUT_SECONDS).is_success
    except httpx.HTTPError:
        return False
