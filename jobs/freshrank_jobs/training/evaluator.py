"""Scores the candidate and its baselines on the same holdout, one model at a time.

With several workers, each scores its share of the shards, and measures its share of the requests.
"""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import pyarrow as pa

from freshrank.errors import FreshrankError
from freshrank.evaluation.gate import all_but_perfect, implausible_jumps
from freshrank.evaluation.results import (
    BASELINE,
    BEST_BASELINE,
    CANDIDATE,
    BaselineInfo,
    Drift,
    Evaluation,
    Obstacle,
    Role,
    measure,
    same_labels,
)
from freshrank.evaluation.scoreboard import Scoreboard, scoreboard
from freshrank.evaluation.scored import Bursts, find_bursts
from freshrank.features.keys import value_keys
from freshrank.labels.kinds import labels_named
from freshrank.lifecycle.changes import has_other_inputs
from freshrank.lifecycle.plan import Baseline, Plan
from freshrank.lifecycle.planner import may_have_seen
from freshrank.records.schema import SEGMENT
from freshrank.records.shards import SEGMENT_VALUES
from freshrank.settings import Settings
from freshrank.state.runs import Run, Training
from freshrank_jobs.training.importance import explain
from freshrank_jobs.training.served_model import as_served, from_any_copy, has_its_code, probe_of
from freshrank_models.distributed.workers import WorkerGroup
from freshrank_models.ranker import Ranker
from freshrank_models.scorer import Scorer


def evaluate_plan(
    run: Run, settings: Settings, workers: WorkerGroup = WorkerGroup(), on_this_host: int = 1, for_release: bool = True
) -> None:
    """A model that is not for release gets no probe, and is explained only if the gate needs that."""
    scoring = _Scoring(run, settings, workers, settings.cache_size // on_this_host)
    segments = _segment_values(run.plan)
    keys = [value_keys(SEGMENT, pa.array(values)).tolist() for values in segments.values()]
    # Scores that outgrow the memory go to the storage's disk, which is more likely to have room than TMPDIR.
    (spill_folder := run.workspace.root / "runs").mkdir(parents=True, exist_ok=True)
    with scoreboard(spill_folder, keys, labels_named(run.plan.columns.labels), workers) as board:
        scorer, explanations = scoring.candidate(board), {}
        if for_release and workers.rank == 0:
            run.put(probe_of(run, scorer))
            explanations[run.plan.spec.main_label] = explain(run, scorer)
        del scorer  # It holds the table.
        evaluation = measure(board, run.plan.columns.labels, segments, scoring.baselines(board))
    if workers.rank:
        return
    plan, labels = run.plan, run.plan.columns.labels
    suspect = [*implausible_jumps(evaluation), *all_but_perfect(evaluation)]
    if unexplained := [label for label in suspect if label not in explanations]:
        scorer = scoring.scorer(as_served(run))
        explanations |= {label: explain(run, scorer, labels.index(label)) for label in unexplained}
    more = {
        "explanation": explanations.pop(labels[0], None),
        "other_explanations": explanations,
        "drifts": {label: Drift.of(plan.train, plan.holdout, at) for at, label in enumerate(labels)},
        "offsets": run.require(Training).offsets,
    }
    run.put(evaluation.model_copy(update=more))


@dataclass(frozen=True)
class _Scoring:
    """Every worker takes the same steps, since they exchange their scores."""

    run: Run
    settings: Settings
    workers: WorkerGroup
    cache_bytes: int

    def scorer(self, ranker: Ranker) -> Scorer:
        return Scorer(ranker, self.run.workspace.records, self.cache_bytes, self._bursts)

    @cached_property
    def _bursts(self) -> Bursts | None:
        plan = self.run.plan
        return find_bursts(plan.spec, self.run.workspace.records, plan.holdout, plan.train)

    def candidate(self, board: Scoreboard) -> Scorer:
        scorer = self.scorer(as_served(self.run))
        board.add(CANDIDATE, scorer.together(self.run.plan.holdout, self.workers))
        return scorer

    def baselines(self, board: Scoreboard) -> dict[Role, BaselineInfo]:
        plan = self.run.plan
        named: dict[Role, Baseline | None] = {BASELINE: plan.baseline, BEST_BASELINE: plan.best_baseline}
        # Matching narrows the board to the rows that both models have, so it comes last.
        order = reversed(named) if plan.baseline_holdout else named
        infos = {role: self._baseline(board, role, which) for role in order if (which := named[role])}
        return {role: infos[role] for role in named if role in infos}

    def _baseline(self, board: Scoreboard, role: Role, which: Baseline) -> BaselineInfo:
        plan, baseline = self.run.plan, Run(self.run.workspace, which.run)
        info = _on_record(self.run, role, which)

        def not_compared(obstacle: Obstacle, detail: str = "") -> BaselineInfo:
            return info.model_copy(update={"not_compared": obstacle, "detail": detail})

        own_holdout = plan.baseline_holdout if role == BASELINE else []
        if not has_its_code(baseline.plan):
            return not_compared("other_inputs", "Its network's module has been edited or removed.")
        if has_other_inputs(baseline.plan.spec, plan.spec) and not own_holdout:
            return not_compared("other_inputs", plan.no_baseline_holdout if role == BASELINE else "")
        if any(may_have_seen(baseline.plan, plan.spec, part) for part in plan.holdout):
            return not_compared("seen_rows")
        if (ranker := self._loaded(baseline, which.version)) is None:
            return not_compared("deleted")
        records = self.run.workspace.records
        if not own_holdout:
            board.add(role, self.scorer(ranker).together(plan.holdout, self.workers))
            return info
        # Its records may name other users, so they do not tell which worker has the candidate's row.
        batches = Scorer(ranker, records, self.cache_bytes).together(own_holdout, self.workers, to_all=True)
        if not board.add_matched(role, batches, ranker.schema.positions_of(plan.columns.labels)):
            return not_compared("other_inputs", "Its spec keeps under half of the holdout's rows.")
        return info

    def _loaded(self, baseline: Run, version: int) -> Ranker | None:
        ranker = from_any_copy(baseline, version, self.settings)
        loaded = self.workers.each([ranker is not None])
        if loaded.any() and not loaded.all():
            raise FreshrankError(
                f"Only some workers can read version {version}. Give every host the same storage and MLflow."
            )
        return ranker


def _on_record(run: Run, role: Role, which: Baseline) -> BaselineInfo:
    """Gather a baseline's earlier figures. If it has learnt wrong rows, the parent's say what AUC is usual."""
    plan, baseline = run.plan, Run(run.workspace, which.run)
    usual = Run(run.workspace, plan.parent.run) if role == BASELINE and plan.unlearnt and plan.parent else baseline
    results = usual.require(Evaluation).results
    recorded = {label: results[label][CANDIDATE] for label in same_labels(usual.brief_plan.spec, plan.spec)}
    main = recorded.pop(plan.spec.main_label, None)
    return BaselineInfo(
        version=which.version,
        recorded_auc=baseline.require(Evaluation).main[CANDIDATE].auc,
        own_auc=main.auc if main else math.nan,
        other_labels=recorded,
        vouches=not any(part.day in plan.unlearnt for part in usual.brief_plan.holdout),
    )


def _segment_values(plan: Plan) -> dict[str, list[str]]:
    """Return the commonest values of each segment column."""
    counts = [Counter[str]() for _ in plan.spec.segments]
    for shard in (shard for part in plan.holdout for shard in part.shards):
        for total, of_shard in zip(counts, shard.segments, strict=True):
            total.update(of_shard)
    commonest = ([value for value, _ in total.most_common(SEGMENT_VALUES)] for total in counts)
    return dict(zip(plan.spec.segments, commonest, strict=True))
