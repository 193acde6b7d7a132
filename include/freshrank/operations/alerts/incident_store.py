"""Where incidents are stored: in the state, or in this machine's memory for as long as the state cannot be written."""

import logging
import os
import tempfile
from dataclasses import dataclass
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import Self

from freshrank.errors import PermanentError
from freshrank.operations.alerts.messages import Alert, Kind, Message
from freshrank.periods import Period
from freshrank.settings import Settings
from freshrank.state.database import Database
from freshrank.state.opening import sqlite_url
from freshrank.state.workspace import Workspace
from freshrank.storage.documents import Document, Json, digest, renamed

log = logging.getLogger("freshrank")
MEMORY = Path("/dev/shm")
ABOUT_A_RUN: tuple[Kind, ...] = ("window-at-risk", "late-logs", "window-missed", "failure", "refusal", "not-started")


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
    refusals: int = 0  # by any target
    latest: Alert | None = None  # the last alert that it covered, if that said something else
    updated: datetime | None = None  # when that came

    @property
    def current(self) -> Alert:
        return self.latest or self.alert

    @classmethod
    def upgrade(cls, content: Json) -> Json:
        alert = content["trouble"]
        kind = "task-failed" if alert["kind"] == "chore-failed" else alert["kind"]
        return renamed(content, {"trouble": "alert"}) | {"alert": alert | {"kind": kind}}

    def covers(self, new: Alert) -> bool:
        ours = self.alert
        if new.kind in ABOUT_A_RUN and ours.kind in ABOUT_A_RUN and new.day in self.days:
            return ours.pages or ours.kind == new.kind
        # Each date's missed window pages, since its cause may be another. Hourly runs share their date's page.
        if new.kind in ("window-missed", "failure", "refusal") and new.day[:10] != ours.day[:10]:
            return False
        return (ours.kind, ours.stage) == (new.kind, new.stage) and new.kind != "rollback"


class Acknowledgement(Document):
    """Someone has seen an incident. It is stored under the incident's id."""

    KIND = "acknowledgement"

    by: str
    at: datetime


@dataclass(frozen=True)
class IncidentStore:
    workspace: Workspace

    @classmethod
    def spare(cls, settings: Settings, name: str) -> Self:
        """Open the store that this machine falls back on. It needs neither the storage's disk nor a server."""
        (folder := _spare_folder(settings)).mkdir(0o700, exist_ok=True)
        if folder.lstat().st_uid != os.getuid():
            raise PermissionError(f"{folder} belongs to another user.")
        return cls(Workspace(Database.connect(sqlite_url(folder / "incidents.db"), name), folder))

    @staticmethod
    def has_spare(settings: Settings) -> bool:
        return _spare_folder(settings).exists()

    def unfinished(self) -> list[Incident]:
        """List the incidents that are open or not yet delivered. A damaged one must not silence the others."""
        found: list[Incident] = []
        for name in self.workspace.documents.names(Incident, "open/"):
            try:
                found += filter(None, [self.workspace.documents.get(Incident, name)])
            except PermanentError as error:
                log.warning("An incident is passed over. %s", error)
        return found

    def worth_showing(self) -> list[Incident]:
        """List the open incidents, pages first. A page about a run outdates the warnings that came before it."""
        found = [each for each in self.unfinished() if not each.resolved]
        paged = {day for each in found if each.alert.pages and each.alert.kind in ABOUT_A_RUN for day in each.days}
        outdated = [
            each for each in found if each.alert.kind in ABOUT_A_RUN and not each.alert.pages and {*each.days} <= paged
        ]
        return sorted((each for each in found[::-1] if each not in outdated), key=lambda each: not each.alert.pages)

    def recently_resolved(self, count: int) -> list[Incident]:
        closed = (each for _, each in self.workspace.documents.descending(Incident, "closed/"))
        return [*(each for each in self.unfinished()[::-1] if each.resolved), *islice(closed, count)][:count]

    def acknowledgement(self, incident: Incident) -> Acknowledgement | None:
        return self.workspace.documents.get(Acknowledgement, incident.id)

    def put(self, incident: Incident) -> Incident:
        self.workspace.documents.put(f"open/{incident.id}", incident)
        return incident

    def close(self, incident: Incident) -> None:
        with self.workspace.transaction():
            self.workspace.documents.put(f"closed/{incident.id}", incident)
            self.workspace.documents.delete(Incident, f"open/{incident.id}")

    def learn_from(self, other: "IncidentStore") -> None:
        """Take over each incident that has come further in the other store."""
        ours = {incident.id: incident for incident in self.unfinished()}
        for theirs in other.unfinished():
            is_ahead = theirs.id not in ours or _progress(theirs) > _progress(ours[theirs.id])
            if is_ahead and not self._has_closed(theirs.id):
                self.put(theirs)
        for name in filter(other._has_closed, ours):
            self.close(other.workspace.documents.require(Incident, f"closed/{name}"))

    def clear(self) -> None:
        self.workspace.documents.delete_all(Incident, "")

    def _has_closed(self, incident: str) -> bool:
        return self.workspace.documents.has(Incident, f"closed/{incident}")


def _progress(incident: Incident) -> tuple[int, int, int]:
    return len(incident.messages), sum(incident.delivered.values()), len(incident.days)


def _spare_folder(settings: Settings) -> Path:
    state = settings.database_url.get_secret_value() if settings.database_url else settings.storage
    memory = MEMORY if MEMORY.is_dir() else Path(tempfile.gettempdir())
    return memory / f"freshrank-{digest(os.getuid(), state)}"
