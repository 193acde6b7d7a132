"""Tracks incidents. Each is stored before anyone is told, as is each delivery, so none is repeated or lost.

If the state cannot be written, a spare store in memory takes its place. If that fails too, an alert goes unrecorded.
"""

import logging
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Self

from freshrank.errors import FreshrankError, error_summary
from freshrank.links import HOUSEKEEPING, refresh_dag_id
from freshrank.operations.alerts.delivery import targets
from freshrank.operations.alerts.incident_store import Acknowledgement, Incident, IncidentStore
from freshrank.operations.alerts.messages import Alert, closing, opening
from freshrank.settings import Settings
from freshrank.state.opening import open_workspace
from freshrank.state.workspace import Workspace
from freshrank.storage.documents import digest

log = logging.getLogger("freshrank")
STATE_ERRORS = (FreshrankError, OSError)
GIVE_UP_AFTER = timedelta(days=1)
# A target that has refused so many messages in one round is taken to be down, and is left until the next.
MOST_REFUSALS = 3
# Incidents take turns, so that two processes do not both send one message.
_LEASE = "incidents"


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
        return [incident for incident in IncidentStore(self.workspace).unfinished() if not incident.resolved]

    def report(self, alert: Alert) -> None:
        def open_incident(store: IncidentStore) -> None:
            known = [each for each in store.unfinished() if not each.resolved and each.covers(alert)]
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
            for incident in (each for each in store.unfinished() if not each.resolved and is_over(each)):
                messages = [*incident.messages, closing(self.settings, self.pipelines, incident.alert, why)]
                store.put(incident.model_copy(update={"resolved": datetime.now(UTC), "messages": messages}))

        with suppress(*STATE_ERRORS):
            if not (IncidentStore.has_spare(self.settings) or any(map(is_over, self.unresolved()))):
                return
        self._change_and_deliver(close_incidents)

    def acknowledge(self, incident: Incident, by: str) -> None:
        """Record who has seen it. A failed override or experiment is over with that, since nothing will retry it."""
        if not IncidentStore(self.workspace).acknowledgement(incident):
            self.workspace.documents.put(incident.id, Acknowledgement(by=by, at=datetime.now(UTC)))
        if incident.alert.kind == "task-failed" and incident.alert.dag not in (HOUSEKEEPING, refresh_dag_id(self.name)):
            self.resolve(lambda each: each.id == incident.id, f"{by} acknowledged it.")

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
        for incident in sorted(store.unfinished(), key=lambda each: each.refusals):
            for target in (each for each in everyone if refusals[each.name] < MOST_REFUSALS):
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
