"""Scores a new day with the versions that served it, and sets that beside what the logs say they served."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from freshrank.evaluation.canary import measure_skew, no_sums, read_out, sums_of
from freshrank.evaluation.live_quality import LiveQuality, Readout, Skew
from freshrank.evaluation.scoreboard import scoreboard
from freshrank.evaluation.scored import Scored
from freshrank.history.clock import Clock
from freshrank.labels.metrics import Scores
from freshrank.lifecycle.changes import has_other_inputs
from freshrank.lifecycle.plan import DatasetVersion
from freshrank.lifecycle.planner import may_have_seen
from freshrank.lifecycle.versions import Version, version_served_as
from freshrank.records.manifest import Slice, by_shard, sample_of
from freshrank.records.schema import IDENTITY_BITS
from freshrank.records.shards import UNKNOWN, ServedRows
from freshrank.state.datasets import BaselineDataset, baseline_dataset_name
from freshrank.state.releases import Challenger
from freshrank.state.runs import Run, Versions
from freshrank_jobs.context import Context
from freshrank_jobs.training.served_model import from_any_copy, has_its_code
from freshrank_models.scorer import Scorer

SCORED_ROWS = 1_000_000
_IDENTITY = (1 << IDENTITY_BITS) - 1


def measure_day(
    context: Context, live: Version, challenger: Challenger | None, earlier: Sequence[LiveQuality]
) -> LiveQuality:
    """`context` has the spec as it was extracted. Only a sample is scored, and every row counts in the readout."""
    revision = context.dataset().revisions[context.day]
    day = _Day(context, context.workspace.manifest(context.day, revision).slices)
    traffic, scored = day.rows_by_version(), day.scored_by(live)
    notes = [] if scored else [f"Version {live.number} cannot score {context.day}: its files or its columns are gone."]
    if traffic[UNKNOWN]:
        notes.append(
            f"{traffic[UNKNOWN]:,} of {traffic.total():,} rows have no version in {context.spec.logs.served_version}."
        )
    # Logs that come late were served by the predecessors of today's live model and challenger.
    challengers, skews = challenger.hold.challengers if challenger else [], []
    for numbers in (
        (traffic.keys() - challengers, traffic.keys() & challengers) if context.spec.logs.served_score else ()
    ):
        known = (Versions(context.workspace).get(version) for version in sorted(numbers, key=lambda n: -traffic[n])[:3])
        if busiest := next((version for version in known if version and version.has_plan), None):
            skews.append(day.skew(busiest, scored if busiest.number == live.number else day.scored_by(busiest)))
    readout = day.readout(live, challenger, earlier) if challenger and traffic.keys() & challengers else None
    if challenger and not readout and context.spec.release.mode == "canary":
        notes.append(f"The logs show no users of the challenger, version {challenger.number}, beside the live model's.")
    return LiveQuality(
        day=context.day,
        revision=revision,
        version=live.number,
        scores=_measured(scored) if scored else None,
        skews=list(filter(None, skews)),
        readout=readout,
        notes=notes,
    ).judged(earlier, context.spec)


@dataclass(frozen=True)
class _Day:
    context: Context
    slices: list[Slice]

    def rows_by_version(self) -> Counter[int]:
        counts = Counter[int]()
        for rows in self._served(self.slices):
            counts.update(
                dict(zip(*(column.tolist() for column in np.unique(rows.versions, return_counts=True)), strict=True))
            )
        return counts

    def scored_by(self, version: Version) -> Scored | None:
        """Return the scores for the main label, or None if the version cannot score these logs."""
        context, run = self.context, Run(self.context.workspace, version.run)
        plan = run.brief_plan
        slices = [part for part in self._records_for(run) if not may_have_seen(run.plan, context.spec, part)]
        if not (slices and has_its_code(plan) and (ranker := from_any_copy(run, version.number, context.settings))):
            return None
        label = ranker.schema.positions_of([context.spec.main_label])[0] or 0
        batches = Scorer(ranker, context.workspace.records, context.settings.cache_size).batches(
            sample_of(slices, SCORED_ROWS)
        )
        return Scored.joined(batch.of_labels([label]) for batch in batches)

    def skew(self, version: Version, scored: Scored | None) -> Skew | None:
        if scored is None:
            return None
        ids, first, counts = np.unique(scored.ids & _IDENTITY, return_index=True, return_counts=True)
        ids, recomputed, matched = ids[counts == 1], scored.scores[first[counts == 1], 0], []
        for rows in self._served(self.slices) if len(ids) else ():
            at = np.searchsorted(ids, served_ids := rows.ids & _IDENTITY).clip(max=len(ids) - 1)
            kept = (ids[at] == served_ids) & (rows.versions == version.number) & ~np.isnan(rows.scores)
            matched += [(rows.scores[kept], recomputed[at[kept]], rows.windows[kept])] if kept.any() else []
        if not matched:
            return None
        clock, day = Clock.of(self.context.spec), self.context.day
        lag_share = min(clock.lag / (clock.step or clock.end(day) - clock.start(day)), 1)
        skew = measure_skew(version.number, *map(np.concatenate, zip(*matched, strict=True)))
        return skew.model_copy(update={"lag_share": lag_share})

    def readout(self, live: Version, challenger: Challenger, earlier: Sequence[LiveQuality]) -> Readout | None:
        challengers = challenger.hold.challengers
        sums = sum((sums_of(self._served([part]), live.number, challengers) for part in self.slices), no_sums())
        so_far = (past.readout for past in reversed(earlier) if past.readout)
        last = next(
            (past for past in so_far if (past.live, past.challengers[0]) == (live.number, challengers[0])), None
        )
        return read_out(last, sums, live.number, challengers) if sums.any() else None

    def _records_for(self, run: Run) -> list[Slice]:
        """A model with other features than today's spec has records of its own, if it is the live one."""
        context, spec, workspace = self.context, run.brief_plan.spec, self.context.workspace
        if not has_other_inputs(spec, context.spec):
            return self.slices
        extracted = workspace.documents.get(BaselineDataset, baseline_dataset_name(context.source, spec))
        revisions = (
            workspace.documents.require(DatasetVersion, extracted.dataset).revisions
            if extracted and extracted.dataset
            else {}
        )
        return workspace.manifest(context.day, revisions[context.day]).slices if context.day in revisions else []

    def _served(self, slices: Sequence[Slice]) -> Iterator[ServedRows]:
        for shard in (part for part in by_shard(slices) if part.shards[0].served):
            rows = ServedRows.read(self.context.workspace.records, shard)
            numbers, at = np.unique(rows.versions, return_inverse=True)
            yield rows._replace(versions=np.array([*map(version_served_as, numbers.tolist())])[at])


def _measured(scored: Scored) -> Scores | None:
    with scoreboard() as board:
        board.add("live", [scored.without_requests()])
        scores = board.measure(0)["live"][0]
    return scores if scores.rows else None
