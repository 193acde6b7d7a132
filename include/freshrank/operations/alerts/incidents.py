"""Tracks incidents. Each is stored before anyone is told, as is each delivery, so none is repeated or lost."""

import logging
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Self

from freshrank.operations.alerts.delivery import targets
from freshrank.operations.alerts.messages import Alert, Kind, Message, closing, opening
from freshrank.periods import Period
from freshrank.settings import Settings
from freshrank.state.opening import open_workspace
from freshrank.state.workspace import Workspace
from freshrank.storage.documents import Document, Json, renamed

log = logging.getLogger("freshrank")
ABOUT_A_RUN: tuple[Kind, ...] = ("window-at-risk", "late-logs", "window-missed", "failure", "refusal", "not-started")
GIVE_UP_AFTER = timedelta(days=1)


# Incidents take turns, so that two processes do not both send one message.
_LEASE = "incidents"


class Incident(Document):
    KIND = "incident"

    format: int = 2
    id: str
    alert: Alert
    days: list[Period]  # it goes on for as long as later days have the same problem
    opened: datetime
    resolved: datetime | None = None
    messages: list[Message]
    delivered: dict[str, int] = {}  # how many of them each target has taken

    @classmethod
    def upgrade(cls, content: Json) -> Json:
        alert = content["trouble"]
        kind = "task-failed" if alert["kind"] == "chore-failed" else alert["kind"]
        return renamed(content, {"trouble": "alert"}) | {"alert": alert | {"kind": kind}}

    def covers(self, new: Alert) -> bool:
        ours = self.alert
        if new.kind in ABOUT_A_RUN and ours.kind in ABOUT_A_RUN and new.day in self.days:
            return ours.pages or ours.kind == new.kind
        return (ours.kind, ours.stage) == (new.kind, new.stage) and new.kind != "rollback"


@dataclass(frozen=True)
class Incidents:
    settings: Settings
    workspace: Workspace
    pipelines: Sequence[str]

    @classmethod
    def of(cls, settings: Settings, name: str) -> Self:
        return cls(settings, open_workspace(settings, name), [name])

    def unresolved(self) -> list[Incident]:
        return [incident for incident in self._unfinished() if not incident.resolved]

    def report(self, alert: Alert) -> None:
        with self.workspace.lease(_LEASE):
            known = [incident for incident in self.unresolved() if incident.covers(alert)]
            if not known:
                now, message = datetime.now(UTC), opening(self.settings, self.pipelines, alert)
                log.warning("%s\n%s", message.title, message.body)
                name = f"{now:%Y%m%dT%H%M%S%f}-{uuid.uuid4().hex[:6]}"
                self._store(Incident(id=name, alert=alert, days=[alert.day], opened=now, messages=[message]))
            elif alert.day not in known[0].days:
                self._store(known[0].model_copy(update={"days": [*known[0].days, alert.day]}))
        self.deliver()

    def resolve(self, is_over: Callable[[Incident], bool], why: str) -> None:
        if not any(map(is_over, self.unresolved())):
            return
        with self.workspace.lease(_LEASE):
            for incident in filter(is_over, self.unresolved()):
                messages = [*incident.messages, closing(self.settings, self.pipelines, incident.alert, why)]
                self._store(incident.model_copy(update={"resolved": datetime.now(UTC), "messages": messages}))
        self.deliver()

    def deliver(self) -> bool:
        """Send each target the messages that it lacks, in order. Return whether every target has them all."""
        everyone, silent = targets(self.settings), set[str]()
        with self.workspace.lease(_LEASE):
            for incident in self._unfinished():
                for target in everyone:
                    for at in range(incident.delivered.get(target.name, 0), len(incident.messages)):
                        if target.name in silent or not target.send(incident.id, incident.messages[at]):
                            silent.add(target.name)
                            break
                        delivered = incident.delivered | {target.name: at + 1}
                        incident = self._store(incident.model_copy(update={"delivered": delivered}))
                # This process may know fewer targets than the one that paged.
                owed = {*incident.delivered, *(target.name for target in everyone)}
                told = all(incident.delivered.get(name) == len(incident.messages) for name in owed)
                if incident.resolved and (told or datetime.now(UTC) - incident.resolved > GIVE_UP_AFTER):
                    with self.workspace.transaction():
                        self.workspace.documents.put(f"closed/{incident.id}", incident)
                        self.workspace.documents.delete(Incident, f"open/{incident.id}")
        return not silent

    def _unfinished(self) -> list[Incident]:
        return list(self.workspace.documents.all(Incident, "open/").values())

    def _store(self, incident: Incident) -> Incident:
        self.workspace.documents.put(f"open/{incident.id}", incident)
        return incident
