"""Decides which events and snapshots an extraction has to make, and publishes them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from freshrank.history.aggregators import aggregators_of, reach_of
from freshrank.history.chain import Chain, Deliveries, events_name
from freshrank.history.clock import NEVER, SLACK, Clock, moment
from freshrank.history.events import CONTENTS, Contents, Stored
from freshrank.lifecycle.changes import untouched_history
from freshrank.logs.input_files import InputFiles, extraction_settings
from freshrank.periods import Period, shifted
from freshrank.records.schema import Schema
from freshrank.spec import Spec
from freshrank.state.runs import lineage_before
from freshrank.state.workspace import Workspace
from freshrank_jobs.extract.cluster import Attempt
from freshrank_jobs.extract.counters import Counters, Written
from freshrank_jobs.extract.survey import DaySurvey

# The events, questions and rows of a snapshot that one task holds, and the fewest that are worth a task.
MOST_ROWS_A_RANGE, LEAST_ROWS_A_RANGE = 4_000_000, 2_000_000
LEAST_RANGES = 16


@dataclass(frozen=True)
class History:
    """The stored events and snapshots that a run for `input_files.day` goes on from, and those that it must add."""

    workspace: Workspace
    spec: Spec
    input_files: InputFiles
    deliveries: Mapping[Period, str]  # of the days within the run's history. Other days count as they last were.
    cutoff: int | None = None  # of the snapshot to make, if not the end of that day

    @cached_property
    def chain(self) -> Chain:
        clock, today, deliveries = self._clock, self.input_files.day, self.deliveries
        earlier = {day: rows for day, rows in self._ledger.periods.items() if day < today and day not in deliveries}
        reach = clock.start(today) - reach_of(Schema.of(self.spec), clock)
        # A snapshot that has counted lost events could never let go of them, so it must get another name.
        lost = [day for day in earlier if events_name(day, earlier[day]) not in self.stored and clock.end(day) > reach]
        uncounted = [*self.input_files.uncounted, *((day, None) for day in lost)]
        return Chain(self._ledger.origin or self.input_files.settings, earlier | dict(deliveries), uncounted)

    @cached_property
    def stored(self) -> set[str]:
        return {blob.name for kind in ("events", "snapshots") for blob in self.workspace.blobs.find(f"{kind}/*/*")}

    @property
    def until(self) -> int:
        return self.cutoff or self._clock.end(self.input_files.day)

    @property
    def snapshot(self) -> str:
        """Name the blob with the snapshot to make."""
        is_at_the_end = self.until == self._clock.end(self.input_files.day)
        return self.chain.snapshot(self.input_files.day) + ("" if is_at_the_end else f"-{moment(self.until):%H%M}")

    def plan(self, attempt: Attempt, read: Mapping[Period, DaySurvey], to_write: Collection[Period]) -> Counters | None:
        """Return what the executors have to do so that these days' records can be written, or None if nothing."""
        chain, clock, until = self.chain, self._clock, self.until
        fresh = {day: chain.events(day) for day in read if chain.events(day) not in self.stored}
        if not (to_write or fresh or self.snapshot not in self.stored):
            return None
        needed = min([until, *(clock.earliest_cutoff_for(day, read[day].start) for day in to_write)])
        base, earlier = self._start(needed, fresh)
        # The next run's first rows see a snapshot from before this period's end, so an older one is kept for them.
        older = self._newest_until(clock.earliest_cutoff_for(shifted(self.input_files.day, 1)), chain.counted)
        snapshots, since = {until: self.snapshot}, base.contents.until if base else NEVER
        if older and to_write and older not in self._ledger.inherited:
            snapshots[clock.end(older)] = chain.snapshot(older)
        snapshots = {cutoff: name for cutoff, name in snapshots.items() if cutoff >= since and name not in self.stored}
        rows = 2 * len(Schema.of(self.spec).from_history) * sum(read[day].kept for day in {*to_write, *fresh})
        rows += sum(sum(stored.contents.rows.values()) for stored in (*earlier, *filter(None, [base])))
        wanted = max(rows // MOST_ROWS_A_RANGE + 1, min(LEAST_RANGES, rows // LEAST_ROWS_A_RANGE))
        ranges, counted = 1 << (wanted - 1).bit_length(), fresh.keys() & chain.counted
        folders = {name: attempt.folder(name) for name in (*fresh.values(), *snapshots.values())}
        return Counters(self.spec, ranges, base, until, earlier, fresh, counted, snapshots, folders)

    def publish(self, attempt: Attempt, counters: Counters, written: Sequence[Written]) -> None:
        """Publish the blobs, given what the task of each range has written."""
        spans = {name: (self._clock.start(day), self._clock.start(day)) for day, name in counters.fresh.items()}
        spans |= {name: (NEVER, cutoff) for cutoff, name in counters.snapshots.items()}
        for name, (since, until) in spans.items():
            parts = [task[name] for task in written]
            rows, keys = ({feature: sum(part[feature][at] for part in parts) for feature in parts[0]} for at in (0, 1))
            until = max(until, *(latest + 1 for part in parts for _, _, latest in part.values()))
            contents = Contents(ranges=len(written), since=since, until=until, rows=rows, keys=keys)
            attempt.publish(counters.folders[name], self.workspace.blobs[name], CONTENTS, contents)

    def record(self) -> None:
        with self.workspace.transaction():
            self.workspace.documents.put(self.input_files.settings, replace(self)._ledger)  # as it is by now

    @cached_property
    def _clock(self) -> Clock:
        return Clock.of(self.spec)

    @cached_property
    def _ledger(self) -> Deliveries:
        """After an edit, the counters and sequences that it leaves alone go on from those of the live model."""
        documents, files = self.workspace.documents, self.input_files
        ledger = documents.get(Deliveries, files.settings) or Deliveries()
        live = lineage_before(self.workspace, files.day).baseline
        if live and (settings := extraction_settings(live.plan.spec)) != files.settings:
            former = documents.get(Deliveries, settings) or Deliveries()
            features = untouched_history(live.plan.spec, self.spec)
            ledger = ledger.inheriting(former, settings, features) if features else ledger
        return ledger.plus(self.deliveries)

    def _start(self, needed: int, fresh: Collection[Period]) -> tuple[Stored | None, list[Stored]]:
        """Return the newest snapshot that is not after `needed`, if one will do, and the stored events to add to it."""
        chain, clock = self.chain, self._clock
        stored = {day for day in chain.counted if chain.events(day) in self.stored}
        base = self._newest_until(needed, [day for day in chain.counted if chain.snapshot(day) in self.stored])
        since, aggregators = clock.end(base) if base else NEVER, aggregators_of(Schema.of(self.spec), clock)
        spans = [span for aggregator in aggregators for span in aggregator.spans(since, self.until)]
        days = [d for d in chain.counted if any(a < clock.end(d) + SLACK and clock.start(d) < b for a, b in spans)]
        # Events that are gone could never be taken out of the snapshot's windows, so all is then counted anew.
        if base is None or set(days) - stored - set(fresh):
            return None, [self._open(day, chain.events(day)) for day in sorted(stored)]
        events = [self._open(day, chain.events(day)) for day in days if day in stored]
        return self._open(base, chain.snapshot(base)), events

    def _newest_until(self, cutoff: int, days: Sequence[Period]) -> Period | None:
        return next((day for day in reversed(days) if self._clock.end(day) <= cutoff), None)

    def _open(self, day: Period, name: str) -> Stored:
        stored = Stored.open(self.workspace.blobs[name].location)
        return stored.only(self._ledger.inherited[day]) if day in self._ledger.inherited else stored
