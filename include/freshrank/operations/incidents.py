"""Tells the on-call engineer of each problem once, and again when it is over.

An incident is stored before anyone is told, as is each delivery, so none is repeated or lost. If the state cannot be
written, a spare store in this machine's memory takes its place. If that fails too, an alert goes unrecorded.
"""

import logging
import os
import tempfile
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import islice
from pathlib import Path
from typing import Self

from freshrank.errors import FreshrankError, PermanentError, error_summary
from freshrank.links import HOUSEKEEPING, refresh_dag_id
from freshrank.operations.alerts import Alert, Kind, Message, closing, opening, targets
from freshrank.periods import Period
from freshrank.settings import Settings
from freshrank.state.database import Database
from freshrank.state.workspace import Workspace, open_workspace, sqlite_url
from freshrank.storage.documents import Document, Json, digest, renamed

log = logging.getLogger("freshrank")
MEMORY = Path("/dev/shm")
ABOUT_A_RUN: tuple[Kind, ...] = ("window-at-risk", "late-logs", "window-missed", "failure", "refusal", "not-started")
STATE_ERRORS = (FreshrankError, OSError)
GIVE_UP_AFTER = timedelta(days=1)
# A target that has refused so many messages in one round is taken to be down, and is left until the next.
MOST_REFUSALS = 3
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
        first = self.alert
        if new.kind in ABOUT_A_RUN and first.kind in ABOUT_A_RUN and new.day in self.days:
            return first.pages or first.kind == new.kind
        # Each date's missed window pages, since its cause may be another. Hourly runs share their date's page.
        if new.kind in ("window-missed", "failure", "refusal") and new.day[:10] != first.day[:10]:
            return False
        return (first.kind, first.stage) == (new.kind, new.stage) and new.kind != "rollback"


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
        incidents: list[Incident] = []
        for name in self.workspace.documents.names(Incident, "open/"):
            try:
                incidents += filter(None, [self.workspace.documents.get(Incident, name)])
            except PermanentError as error:
                log.warning("An incident is passed over. %s", error)
        return incidents

    def unresolved(self) -> list[Incident]:
        return [incident for incident in self.unfinished() if not incident.resolved]

    def worth_showing(self) -> list[Incident]:
        """List the open incidents, pages first. A page about a run outdates the warnings that came before it."""
        newest_first = self.unresolved()[::-1]
        pages = [incident for incident in newest_first if incident.alert.pages]
        paged = {day for page in pages if page.alert.kind in ABOUT_A_RUN for day in page.days}
        warnings = (incident for incident in newest_first if not incident.alert.pages)
        return pages + [w for w in warnings if not (w.alert.kind in ABOUT_A_RUN and {*w.days} <= paged)]

    def recently_resolved(self, count: int) -> list[Incident]:
        closed = (incident for _, incident in self.workspace.documents.descending(Incident, "closed/"))
        return [*(incident for incident in self.unfinished()[::-1] if incident.resolved), *islice(closed, count)][
            :count
        ]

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
        known = {incident.id: incident for incident in self.unfinished()}
        for incoming in other.unfinished():
            is_ahead = incoming.id not in known or _progress(incoming) > _progress(known[incoming.id])
            if is_ahead and not self._has_closed(incoming.id):
                self.put(incoming)
        for name in filter(other._has_closed, known):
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


@dataclass(frozen=True)
class Incidents:
    settings: Settings
    name: str  # of the workspace
    pipelines: Sequence[str]

    @classmethod
    def of(cls, settings: Settings, name: str) -> Self:
        return cls(settings, name, [name])

    @property
    def workspace(self) -> Workspace:
        return open_workspace(self.settings, self.name)

    def unresolved(self) -> list[Incident]:
        return IncidentStore(self.workspace).unresolved()

    def report(self, alert: Alert) -> None:
        def open_incident(store: IncidentStore) -> None:
            known = [other for other in store.unresolved() if other.covers(alert)]
            if not known:
                now, message = datetime.now(UTC), opening(self.settings, self.pipelines, alert)
                log.warning("%s\n%s", message.title, message.body)
                name = f"{now:%Y%m%dT%H%M%S%f}-{uuid.uuid4().hex[:6]}"
                store.put(Incident(id=name, alert=alert, days=[alert.day], opened=now, messages=[message]))
                return
            incident = known[0]
            news: dict[str, object] = {} if alert.day in incident.days else {"days": [*incident.days, alert.day]}
            # That the window has ended too says less than the failure that came before.
            if alert != incident.current and alert.kind in (incident.current.kind, "failure", "refusal"):
                news |= {"latest": alert, "updated": datetime.now(UTC)}
            if news:
                store.put(incident.model_copy(update=news))

        try:
            self._change_and_deliver(open_incident)
        except STATE_ERRORS as error:
            log.error("This alert cannot be recorded, so it may be repeated: %s", error_summary(error))
            message = opening(self.settings, self.pipelines, alert)
            for target in targets(self.settings):
                target.send(digest(message.title), message)

    def resolve(self, is_over: Callable[[Incident], bool], why: str) -> None:
        def close_incidents(store: IncidentStore) -> None:
            for incident in filter(is_over, store.unresolved()):
                messages = [*incident.messages, closing(self.settings, self.pipelines, incident.alert, why)]
                store.put(incident.model_copy(update={"resolved": datetime.now(UTC), "messages": messages}))

        with suppress(*STATE_ERRORS):
            if not (IncidentStore.has_spare(self.settings) or any(map(is_over, self.unresolved()))):
                return
        self._change_and_deliver(close_incidents)

    def resolve_kind(self, kind: Kind, why: str) -> None:
        self.resolve(lambda incident: incident.alert.kind == kind, why)

    def acknowledge(self, incident: Incident, by: str) -> None:
        """Record who has seen it. A failed override or experiment is over with that, since nothing will retry it."""
        if not IncidentStore(self.workspace).acknowledgement(incident):
            self.workspace.documents.put(incident.id, Acknowledgement(by=by, at=datetime.now(UTC)))
        if incident.alert.kind == "task-failed" and incident.alert.dag not in (HOUSEKEEPING, refresh_dag_id(self.name)):
            self.resolve(lambda other: other.id == incident.id, f"{by} acknowledged it.")

    def deliver(self) -> bool:
        """Send each target the messages that it lacks. Return whether every target has them all."""
        return self._change_and_deliver(lambda _: None)

    def _change_and_deliver(self, change: Callable[[IncidentStore], None]) -> bool:
        try:
            store = IncidentStore(self.workspace)
            with store.workspace.lease(_LEASE):
                self._take_back_from_spare(store)
                change(store)
                return self._deliver(store)
        except STATE_ERRORS as error:
            log.warning("Incidents are kept in memory until the state works again. %s", error_summary(error))
        spare = IncidentStore.spare(self.settings, self.name)
        with spare.workspace.lease(_LEASE):
            with suppress(*STATE_ERRORS):  # On a full disk, the state can still tell who has been paged.
                spare.learn_from(IncidentStore(self.workspace))
            change(spare)
            return self._deliver(spare)

    def _take_back_from_spare(self, store: IncidentStore) -> None:
        with suppress(*STATE_ERRORS):
            if IncidentStore.has_spare(self.settings):
                spare = IncidentStore.spare(self.settings, self.name)
                with spare.workspace.lease(_LEASE):
                    store.learn_from(spare)
                    spare.clear()

    def _deliver(self, store: IncidentStore) -> bool:
        """Each incident's messages go in order. Incidents that have been refused go last, so that they block none."""
        everyone, refusals = targets(self.settings), Counter[str]()
        for incident in sorted(store.unfinished(), key=lambda incident: incident.refusals):
            for target in (target for target in everyone if refusals[target.name] < MOST_REFUSALS):
                for at in range(incident.delivered.get(target.name, 0), len(incident.messages)):
                    if not target.send(incident.id, incident.messages[at], patiently=not refusals[target.name]):
                        refusals[target.name] += 1
                        incident = store.put(incident.model_copy(update={"refusals": incident.refusals + 1}))
                        break
                    delivered = incident.delivered | {target.name: at + 1}
                    incident = store.put(incident.model_copy(update={"delivered": delivered}))
            # This process may know fewer targets than the one that paged.
            owed = {*incident.delivered, *(target.name for target in everyone)}
            told = all(incident.delivered.get(name) == len(incident.messages) for name in owed)
            if incident.resolved and (told or datetime.now(UTC) - incident.resolved > GIVE_UP_AFTER):
                store.close(incident)
        return not refusals
