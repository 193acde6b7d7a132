"""Scores the candidate and its baselines on the same holdout, one model at a time.

With several workers, each scores its share of the shards, and the first computes the metrics.
"""

import math
from collections import Counter, deque
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa

from freshrank.errors import FreshrankError
from freshrank.evaluation.metrics import Scored
from freshrank.evaluation.results import (
    BASELINE,
    BEST_BASELINE,
    CANDIDATE,
    BaselineInfo,
    Evaluation,
    Obstacle,
    Role,
    measure,
)
from freshrank.evaluation.scoreboard import scoreboard
from freshrank.features.keys import value_keys
from freshrank.lifecycle.plan import Baseline, Plan
from freshrank.lifecycle.planner import may_have_seen
from freshrank.records.schema import SEGMENT
from freshrank.records.shards import SEGMENT_VALUES
from freshrank.settings import Settings
from freshrank.state.runs import Run
from freshrank_jobs.training.loading import as_served, from_any_copy
from freshrank_jobs.training.probing import probe_of
from freshrank_models.distributed.workers import WorkerGroup
from freshrank_models.training.scoring import Scorer


def evaluate_plan(run: Run, settings: Settings, workers: WorkerGroup = WorkerGroup(), on_this_host: int = 1) -> None:
    cache_bytes = settings.cache_size // on_this_host
    if workers.rank:
        _score_all(run, settings, workers, cache_bytes, lambda _, batches: deque(batches, maxlen=0))
        return
    segments = _segment_values(run.plan)
    keys = [value_keys(SEGMENT, pa.array(values)).tolist() for values in segments.values()]
    # Scores that outgrow the memory go to the storage's disk, which is more likely to have room than TMPDIR.
    (spill_folder := run.workspace.root / "runs").mkdir(parents=True, exist_ok=True)
    with scoreboard(spill_folder, keys) as board:
        baselines = _score_all(run, settings, workers, cache_bytes, board.add)
        evaluation = measure(board, run.plan.columns.labels, segments, baselines)
    run.put(evaluation)


def _score_all(
    run: Run, settings: Settings, workers: WorkerGroup, cache_bytes: int, keep: Callable[[str, Iterator[Scored]], Any]
) -> dict[Role, BaselineInfo]:
    """Give each model's name and scores to `keep`, and return what is known of the baselines."""
    plan, records = run.plan, run.workspace.records

    def score_baseline(role: Role, which: Baseline) -> BaselineInfo:
        theirs = Run(run.workspace, which.run)
        if obstacle := _obstacle(theirs.plan, plan):
            return BaselineInfo(version=which.version, not_compared=obstacle)
        ranker = from_any_copy(theirs, which.version, settings)
        loaded = workers.each([ranker is not None])
        if loaded.any() and not loaded.all():
            raise FreshrankError(
                f"Only some workers can read version {which.version}. Give every host the same storage and MLflow."
            )
        if ranker is None:
            return BaselineInfo(version=which.version, not_compared="deleted")
        keep(role, Scorer(ranker, records, cache_bytes).together(plan.holdout, workers))
        same_labels = (theirs.plan.spec.labels, theirs.plan.spec.weight) == (plan.spec.labels, plan.spec.weight)
        own_auc = theirs.require(Evaluation).main[CANDIDATE].auc if same_labels else math.nan
        return BaselineInfo(version=which.version, own_auc=own_auc)

    scorer = Scorer(as_served(run), records, cache_bytes)
    keep(CANDIDATE, scorer.together(plan.holdout, workers))
    # A backtest exports nothing, and so has no snapshot.
    if workers.rank == 0 and (plan.snapshot or not plan.columns.remembered):
        run.put(probe_of(run, scorer))
    del scorer  # It holds the table.
    named: dict[Role, Baseline | None] = {BASELINE: plan.baseline, BEST_BASELINE: plan.best_baseline}
    return {role: score_baseline(role, which) for role, which in named.items() if which}


def _obstacle(theirs: Plan, ours: Plan) -> Obstacle | None:
    same_code = theirs.network_code in (None, ours.network_code)
    if not (same_code and theirs.columns.model_dump_json() == ours.columns.model_dump_json()):
        return "other_inputs"
    return "seen_rows" if any(may_have_seen(theirs, ours.spec, part) for part in ours.holdout) else None


def _segment_values(plan: Plan) -> dict[str, list[str]]:
    """Return the commonest values of each segment column."""
    counts = [Counter[str]() for _ in plan.spec.segments]
    for shard in (shard for part in plan.holdout for shard in part.shards):
        for total, own in zip(counts, shard.segments, strict=True):
            total.update(own)
    commonest = ([value for value, _ in total.most_common(SEGMENT_VALUES)] for total in counts)
    return dict(zip(plan.spec.segments, commonest, strict=True))
