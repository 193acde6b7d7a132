"""Scores the candidate and its baselines on the same holdout, one model at a time."""

import math
from collections import Counter
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from freshrank.evaluation.results import (
    BASELINE,
    BEST_BASELINE,
    CANDIDATE,
    BaselineInfo,
    Evaluation,
    Obstacle,
    Probe,
    Role,
    measure,
)
from freshrank.evaluation.scoreboard import Scoreboard, scoreboard
from freshrank.features.keys import value_keys
from freshrank.lifecycle.plan import Baseline, Plan
from freshrank.lifecycle.planner import may_have_seen
from freshrank.records.manifest import some_shards
from freshrank.records.schema import SEGMENT
from freshrank.records.shards import SEGMENT_VALUES, read_sample
from freshrank.settings import Settings
from freshrank.state.runs import Run
from freshrank_jobs.context import Context

if TYPE_CHECKING:
    from freshrank_models.training.scoring import Scorer

PROBED_SHARDS = 5


def evaluate(context: Context) -> str:
    run = context.run()
    if not run.has(Evaluation):
        run.put(_evaluate(run, context.settings))
    return run.name


def _evaluate(run: Run, settings: Settings) -> Evaluation:
    from freshrank_jobs.training.loading import as_served
    from freshrank_models.training.scoring import Scorer

    plan, segments = run.plan, _segment_values(run.plan)
    named: dict[Role, Baseline | None] = {BASELINE: plan.baseline, BEST_BASELINE: plan.best_baseline}
    keys = [value_keys(SEGMENT, pa.array(values)).tolist() for values in segments.values()]
    # Scores that outgrow the memory go to the storage's disk, which is more likely to have room than TMPDIR.
    (spill_folder := run.workspace.root / "runs").mkdir(parents=True, exist_ok=True)
    with scoreboard(spill_folder, keys) as board:
        scorer = Scorer(as_served(run), run.workspace.records, settings.cache_size)
        board.add(CANDIDATE, scorer.batches(plan.holdout))
        run.put(_probe(run, scorer))
        del scorer  # It holds the table.
        baselines = {role: _score_baseline(board, role, which, run, settings) for role, which in named.items() if which}
        return measure(board, plan.columns.labels, segments, baselines)


def _score_baseline(board: Scoreboard, role: Role, which: Baseline, run: Run, settings: Settings) -> BaselineInfo:
    from freshrank_jobs.training.loading import from_any_copy
    from freshrank_models.training.scoring import Scorer

    plan, theirs = run.plan, Run(run.workspace, which.run)
    if obstacle := _obstacle(theirs.plan, plan):
        return BaselineInfo(version=which.version, not_compared=obstacle)
    if (ranker := from_any_copy(theirs, which.version, settings)) is None:
        return BaselineInfo(version=which.version, not_compared="deleted")
    board.add(role, Scorer(ranker, run.workspace.records, settings.cache_size).batches(plan.holdout))
    same_labels = (theirs.plan.spec.labels, theirs.plan.spec.weight) == (plan.spec.labels, plan.spec.weight)
    own_auc = theirs.require(Evaluation).main[CANDIDATE].auc if same_labels else math.nan
    return BaselineInfo(version=which.version, own_auc=own_auc)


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


def _probe(run: Run, scorer: "Scorer") -> Probe:
    """Pair the raw sample of some shards, which is their first rows, with the scores of the same rows' records."""
    schema, samples, scores = run.plan.columns, [], []
    for part in some_shards(run.plan.holdout, PROBED_SHARDS):
        samples.append(read_sample(run.workspace.records, part))
        scores.append(next(scorer.batches([part])).scores[: len(samples[-1])])
    return Probe(
        inputs={
            name: [value for sample in samples for value in schema.as_sent(column, sample[name].to_pylist())]
            for column, name in schema.served_inputs.items()
        },
        scores=dict(zip(schema.labels, np.concatenate(scores).T.tolist(), strict=True)),
    )
