"""Scores the candidate and its rival on the same holdout."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from freshrank import metrics
from freshrank.gate import Comparison, Evaluation, Scores
from freshrank.records.manifest import Slice
from freshrank.runs import Run
from freshrank_jobs.stages.context import Context

if TYPE_CHECKING:
    from freshrank_models.scoring import Scored


def evaluate(context: Context) -> str:
    run = context.run()
    if not run.evaluation_file.exists():
        _evaluate(run).write(run.evaluation_file)
    return run.name


def score_as_served(run: Run, slices: Sequence[Slice]) -> "Scored":
    from freshrank_models import checkpoint, scoring

    return scoring.score(checkpoint.load(run.checkpoint, run.plan.spec.table.serve_as), run.workspace.records, slices)


def _evaluate(run: Run) -> Evaluation:
    plan, names = run.plan, run.plan.columns.labels
    ours = score_as_served(run, plan.holdout)
    comparison = None
    if plan.rival:
        rival = Run(run.workspace, plan.rival.run)
        comparison = Comparison(version=plan.rival.version, scores=None)
        same_code = rival.plan.network_code in (None, plan.network_code)
        if same_code and rival.plan.columns.model_dump_json() == plan.columns.model_dump_json():
            theirs = score_as_served(rival, plan.holdout)
            error = metrics.auc_difference_error(
                ours.labels[:, 0], ours.scores[:, 0], theirs.scores[:, 0], ours.weights
            )
            comparison = Comparison(version=plan.rival.version, scores=_measure(names, theirs), standard_error=error)
    return Evaluation(
        rows=len(ours.labels),
        positives=dict(zip(names, ours.labels.sum(0).tolist(), strict=True)),
        candidate=_measure(names, ours),
        rival=comparison,
    )


def _measure(names: Sequence[str], scored: "Scored") -> dict[str, Scores]:
    return {
        name: Scores(
            auc=metrics.auc(truth, got, scored.weights),
            log_loss=metrics.log_loss(truth, got, scored.weights),
            mean_score=metrics.mean(got, scored.weights),
        )
        for name, truth, got in zip(names, scored.labels.T, scored.scores.T, strict=True)
    }
