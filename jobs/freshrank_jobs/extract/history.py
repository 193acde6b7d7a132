"""Decides which events and snapshots an extraction has to make, and publishes them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile

from freshrank.history.aggregators import memories_of, reach_of
from freshrank.history.chain import Chain, Deliveries
from freshrank.history.clock import NEVER, SLACK, Clock, moment
from freshrank.history.events import CONTENTS, Contents, Stored
from freshrank.lifecycle.changes import untouched_history
from freshrank.logs.input_files import InputFiles, extraction_settings
from freshrank.periods import Period, shifted
from freshrank.records.manifest import delivery_of
from freshrank.records.schema import Schema
from freshrank.spec import Spec
from freshrank.state.runs import lineage_before
from freshrank.state.workspace import Workspace
from freshrank.storage.location import Location
from freshrank_jobs.extract.cluster import Attempt
from freshrank_jobs.extract.counters import Counters, Written
from freshrank_jobs.extract.survey import DaySurvey

# The events, questions and rows of a snapshot that one task holds, and the fewest that are worth a task.
MOST_ROWS_A_RANGE, LEAST_ROWS_A_RANGE = 4_000_000, 2_000_000
LEAST_RANGES = 16


@dataclass(frozen=True)
class History:
    """What is stored of the counters and sequences that a run for `input_files.day` goes on from."""

    workspace: Workspace
    spec: Spec
    input_files: InputFiles
    deliveries: Mapping[Period, str]  # of the days within the run's history. Other days count as they last were.
    cutoff: int | None = None  # of the snapshot to make, if not the end of that day

    @cached_property
    def chain(self) -> Chain:
        clock, own_day, deliveries = Clock.of(self.spec), self.input_files.day, self.deliveries
        earlier = {day: own for day, own in self.ledger.periods.items() if day < own_day and day not in deliveries}
        reach, whole = clock.start(own_day) - reach_of(Schema.of(self.spec), clock), Chain("", earlier)
        # A snapshot that has counted lost events could never let go of them, so it must get another name.
        lost = [day for day in earlier if whole.events(day) not in self.stored and clock.end(day) > reach]
        uncounted = [*self.input_files.uncounted, *((day, None) for day in lost)]
        return Chain(self.ledger.origin or self.input_files.settings, earlier | dict(deliveries), uncounted)

    @cached_property
    def ledger(self) -> Deliveries:
        """After an edit, the counters and sequences that it leaves alone go on from those of the live model."""
        ours, live = (
            self._recorded(self.input_files.settings),
            lineage_before(self.workspace, self.input_files.day).baseline,
        )
        if live and (settings := extraction_settings(live.plan.spec)) != self.input_files.settings:
            features = untouched_history(live.plan.spec, self.spec)
            ours = ours.inheriting(self._recorded(settings), settings, features) if features else ours
        return ours.plus(self.deliveries)

    @property
    def until(self) -> int:
        return self.cutoff or Clock.of(self.spec).end(self.input_files.day)

    @property
    def snapshot(self) -> str:
        """Name the blob with the snapshot to make."""
        is_at_the_end = self.until == Clock.of(self.spec).end(self.input_files.day)
        return self.chain.snapshot(self.input_files.day) + ("" if is_at_the_end else f"-{moment(self.until):%H%M}")

    def record(self) -> None:
        with self.workspace.transaction():
            self.workspace.documents.put(self.input_files.settings, replace(self).ledger)  # as it is by now

    @cached_property
    def stored(self) -> set[str]:
        return {blob.name for kind in ("events", "snapshots") for blob in self.workspace.blobs.find(f"{kind}/*/*")}

    def open(self, day: Period, name: str) -> Stored:
        stored = Stored.open(self.workspace.blobs[name].location)
        return stored.only(self.ledger.inherited[day]) if day in self.ledger.inherited else stored

    def _recorded(self, settings: str) -> Deliveries:
        return self.workspace.documents.get(Deliveries, settings) or Deliveries()


def still_right(
    workspace: Workspace, spec: Spec, input_files: InputFiles, known: dict[Period, str], days: Collection[Period]
) -> dict[Period, str]:
    """Keep the known revisions up to the first of the days that has to be read, if later records depend on it."""
    if not spec.features.history_keys:
        return known
    history = History(workspace, spec, input_files, {day: delivery_of(revision) for day, revision in known.items()})

    def is_right(day: Period) -> bool:
        return (
            day in known and known[day] == history.chain.revision(day) and history.chain.events(day) in history.stored
        )

    return {day: known[day] for day in takewhile(is_right, sorted(days))}


class Additions:
    """The events and snapshots that one attempt adds."""

    def __init__(self, history: History, read: Mapping[Period, DaySurvey], attempt: Attempt) -> None:
        self._history, self._chain, self._read, self._attempt = history, history.chain, read, attempt
        self._clock, self._own_day = Clock.of(history.spec), history.input_files.day
        self._spans: dict[str, tuple[int, int]] = {}

    def work(self, to_write: Collection[Period]) -> Counters | None:
        """Return what the executors have to do so that these days' records can be written, or None if nothing."""
        history, chain, clock, until = self._history, self._chain, self._clock, self._history.until
        fresh = [day for day in self._read if chain.events(day) not in history.stored]
        if not (to_write or fresh or history.snapshot not in history.stored):
            return None
        needed = min([until, *(clock.earliest_cutoff_for(day, self._read[day].start) for day in to_write)])
        base, earlier = self._start(needed, fresh)
        since, memories = base.contents.until if base else NEVER, memories_of(Schema.of(history.spec), clock)
        # The next run's first rows see a snapshot from before this period's end, so an older one is kept for them.
        older = self._newest_until(clock.earliest_cutoff_for(shifted(self._own_day, 1)), chain.counted)
        snapshots = {until: history.snapshot} | (
            {clock.end(older): chain.snapshot(older)}
            if older and to_write and older not in history.ledger.inherited
            else {}
        )
        rows = 2 * len(memories) * sum(self._read[day].kept for day in {*to_write, *fresh})
        rows += sum(sum(each.contents.rows.values()) for each in (*earlier, *filter(None, [base])))
        wanted = max(rows // MOST_ROWS_A_RANGE + 1, min(LEAST_RANGES, rows // LEAST_ROWS_A_RANGE))
        return Counters(
            spec=history.spec,
            ranges=1 << (wanted - 1).bit_length(),
            base=base,
            until=until,
            earlier=earlier,
            fresh={day: self._claim(chain.events(day), clock.start(day), clock.start(day)) for day in fresh},
            counted=set(fresh) & set(chain.counted),
            snapshots={
                cutoff: self._claim(name, NEVER, cutoff)
                for cutoff, name in snapshots.items()
                if cutoff >= since and name not in history.stored
            },
        )

    def publish(self, written: Sequence[Written]) -> None:
        """Publish the blobs, given what the task of each range has written."""
        for name, (since, until) in self._spans.items():
            parts = [own[str(folder := self._attempt.folder(name))] for own in written]
            rows, keys = ({feature: sum(own[feature][at] for own in parts) for feature in parts[0]} for at in (0, 1))
            until = max(until, *(latest + 1 for own in parts for _, _, latest in own.values()))
            contents = Contents(ranges=len(written), since=since, until=until, rows=rows, keys=keys)
            self._attempt.publish(folder, self._history.workspace.blobs[name], CONTENTS, contents)

    def _start(self, needed: int, fresh: Collection[Period]) -> tuple[Stored | None, list[Stored]]:
        """Return the newest snapshot that is not after `needed`, if one will do, and the stored events to add to it."""
        history, chain, clock = self._history, self._chain, self._clock
        memories = memories_of(Schema.of(history.spec), clock)
        stored = {day for day in chain.counted if chain.events(day) in history.stored}
        base = self._newest_until(needed, [day for day in chain.counted if chain.snapshot(day) in history.stored])
        spans = [
            span for memory in memories for span in memory.spans(clock.end(base) if base else NEVER, history.until)
        ]
        days = [
            day for day in chain.counted if any(a < clock.end(day) + SLACK and clock.start(day) < b for a, b in spans)
        ]
        # Events that are gone could never be taken out of the snapshot's windows, so all is then counted anew.
        if base is None or set(days) - stored - set(fresh):
            return None, [history.open(day, chain.events(day)) for day in sorted(stored)]
        return history.open(base, chain.snapshot(base)), [
            history.open(day, chain.events(day)) for day in days if day in stored
        ]

    def _newest_until(self, cutoff: int, days: Sequence[Period]) -> Period | None:
        return next((day for day in reversed(days) if self._clock.end(day) <= cutoff), None)

    def _claim(self, name: str, since: int, until: int) -> Location:
        self._spans[name] = since, until
        return self._attempt.folder(name)
