"""An incident is stored before anyone is told, and so is each delivery: nothing is sent twice, or forgotten."""

import logging
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Self

from freshrank.alerts.delivery import targets
from freshrank.alerts.messages import Kind, Message, Trouble, closing, opening
from freshrank.periods import Period
from freshrank.settings import Settings
from freshrank.storage import Document
from freshrank.workspace import Workspace

log = logging.getLogger("freshrank")
ABOUT_A_RUN: tuple[Kind, ...] = ("window-at-risk", "late-logs", "window-missed", "failure", "refusal", "not-started")
GIVE_UP_AFTER = timedelta(days=1)


class Incident(Document):
    id: str
    trouble: Trouble
    days: list[Period]  # it goes on for as long as later days have the same trouble
    opened: datetime
    resolved: datetime | None = None
    messages: list[Message]
    delivered: dict[str, int] = {}  # how many of them each target has taken

    def covers(self, new: Trouble) -> bool:
        ours = self.trouble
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
        return cls(settings, Workspace.of(settings, name), [name])

    def unresolved(self) -> list[Incident]:
        return [incident for incident in self._unfinished() if not incident.resolved]

    def report(self, trouble: Trouble) -> None:
        with self.workspace.lock("incidents"):
            known = [incident for incident in self.unresolved() if incident.covers(trouble)]
            if not known:
                now, message = datetime.now(UTC), opening(self.settings, self.pipelines, trouble)
                log.warning("%s\n%s", message.title, message.body)
                name = f"{now:%Y%m%dT%H%M%S%f}-{uuid.uuid4().hex[:6]}"
                self._store(Incident(id=name, trouble=trouble, days=[trouble.day], opened=now, messages=[message]))
            elif trouble.day not in known[0].days:
                self._store(known[0].model_copy(update={"days": [*known[0].days, trouble.day]}))
        self.deliver()

    def resolve(self, is_over: Callable[[Incident], bool], why: str) -> None:
        if not any(map(is_over, self.unresolved())):
            return
        with self.workspace.lock("incidents"):
            for incident in filter(is_over, self.unresolved()):
                messages = [*incident.messages, closing(self.settings, self.pipelines, incident.trouble, why)]
                self._store(incident.model_copy(update={"resolved": datetime.now(UTC), "messages": messages}))
        self.deliver()

    def deliver(self) -> bool:
        """Send what any target still lacks, in order. Returns whether all have all."""
        everyone, silent = targets(self.settings), set[str]()
        with self.workspace.lock("incidents"):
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
                    closed = self.workspace.incidents / "closed"
                    closed.mkdir(exist_ok=True)
                    self._path(incident).replace(closed / self._path(incident).name)
        return not silent

    def _unfinished(self) -> list[Incident]:
        found = (Incident.read_if_present(path) for path in sorted(self.workspace.incidents.glob("[0-9]*.json")))
        return [incident for incident in found if incident]

    def _path(self, incident: Incident) -> Path:
        return self.workspace.incidents / f"{incident.id}.json"

    def _store(self, incident: Incident) -> Incident:
        incident.write(self._path(incident))
        return incident
