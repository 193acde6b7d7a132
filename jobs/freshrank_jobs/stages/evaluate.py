"""Scores the candidate, its rival and the anchor on the same holdout, one model at a time."""

import math
from collections import Counter
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from freshrank.bulk import on_disk
from freshrank.evaluation import ANCHOR, CANDIDATE, Evaluation, Opponent, Probe, Role, measure
from freshrank.plan import Plan, Rival
from freshrank.planner import may_have_seen
from freshrank.records.keys import value_keys
from freshrank.records.manifest import some_shards
from freshrank.records.schema import SEGMENT
from freshrank.records.shards import SEGMENT_VALUES, read_sample
from freshrank.runs import Run
from freshrank.scoreboard import scoreboard
from freshrank_jobs.stages.context import Context

if TYPE_CHECKING:
    from freshrank_models.ranker import Ranker
    from freshrank_models.scoring import Scorer

PROBED_SHARDS = 5


def evaluate(context: Context) -> str:
    run = context.run()
    if not run.evaluation_file.exists():
        _evaluate(run, context.settings.cache_size).write(run.evaluation_file)
    return run.name


def as_served(run: Run) -> "Ranker":
    from freshrank_models import checkpoint

    with on_disk(run.checkpoint) as folder:
        return checkpoint.load(folder, run.plan.spec.table.serve_as)


def _evaluate(run: Run, cache_bytes: int) -> Evaluation:
    from freshrank_models.scoring import Scorer

    plan, records, segments = run.plan, run.workspace.records, _segment_values(run.plan)
    named: dict[Role, Rival | None] = {"rival": plan.rival, "anchor": plan.anchor}
    opponents: dict[Role, Opponent] = {}
    keys = [value_keys(SEGMENT, pa.array(values)).tolist() for values in segments.values()]
    with scoreboard(run.folder, keys) as board:
        scorer = Scorer(as_served(run), records, cache_bytes)
        board.add(CANDIDATE, scorer.batches(plan.holdout))
        _probe(run, scorer).write(run.probe_file)
        del scorer  # It holds the table.
        for role, which in named.items():
            if which:
                theirs = Run(run.workspace, which.run)
                why, own_auc = _why_not_compared(role, theirs, plan), math.nan
                if not why:
                    board.add(role, Scorer(as_served(theirs), records, cache_bytes).batches(plan.holdout))
                    if (theirs.plan.spec.labels, theirs.plan.spec.weight) == (plan.spec.labels, plan.spec.weight):
                        own_auc = Evaluation.read(theirs.evaluation_file).main[CANDIDATE].auc
                opponents[role] = Opponent(version=which.version, not_compared=why, own_auc=own_auc)
        return measure(board, plan.columns.labels, segments, opponents)


def _why_not_compared(role: Role, theirs: Run, plan: Plan) -> str | None:
    if theirs.retirement_file.exists() or (role == ANCHOR and not theirs.checkpoint.exists()):
        return "has been deleted"
    same_code = theirs.plan.network_code in (None, plan.network_code)
    if not (same_code and theirs.plan.columns.model_dump_json() == plan.columns.model_dump_json()):
        return "has other features, labels or network code"
    if any(may_have_seen(theirs.plan, plan.spec, part) for part in plan.holdout):
        return "has learnt some of these rows"
    return None


def _segment_values(plan: Plan) -> dict[str, list[str]]:
    """The commonest values of each column."""
    counts = [Counter[str]() for _ in plan.spec.segments]
    for shard in (shard for part in plan.holdout for shard in part.shards):
        for total, own in zip(counts, shard.segments, strict=True):
            total.update(own)
    commonest = ([value for value, _ in total.most_common(SEGMENT_VALUES)] for total in counts)
    return dict(zip(plan.spec.segments, commonest, strict=True))


def _probe(run: Run, scorer: "Scorer") -> Probe:
    """A shard's sample is its first rows."""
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
