"""The targets of alerts. A target's URL holds its secret, so it is never logged or stored."""

import logging
from dataclasses import dataclass, field
from typing import Any

from tenacity import Retrying, retry_if_result, stop_after_attempt, stop_after_delay, wait_exponential

from freshrank.errors import InputError
from freshrank.operations.alerts.messages import Message
from freshrank.operations.alerts.pagers import send_once
from freshrank.settings import Settings
from freshrank.storage.documents import digest

log = logging.getLogger("freshrank")
# Airflow's DAG processor ends a callback after 50 seconds.
RETRIES: dict[str, Any] = {"stop": stop_after_attempt(4) | stop_after_delay(10), "wait": wait_exponential()}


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
        theirs = logging.getLogger("apprise")
        theirs.disabled = True  # It logs a URL that it cannot parse, secret and all.
        service, theirs.disabled = apprise.Apprise.instantiate(self.url, asset=asset), False
        if service is None:
            raise InputError(
                f"Target {self.number} of FRESHRANK_ALERTS is not a URL that Apprise knows. "
                "Write a webhook as json://HOST/PATH; docs/alerts.md has the others."
            )
        return service


def targets(settings: Settings) -> list[Target]:
    return [Target(number, url) for number, url in enumerate(settings.alerts.get_secret_value().split(), 1)]
