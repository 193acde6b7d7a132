"""Scores the candidate and its rival on the same holdout."""

from collections.abc import Sequence

from freshrank import metrics
from freshrank.gate import Comparison, Evaluation, Scores
from freshrank.runs import Run
from freshrank_jobs.stages.context import Context


def evaluate(context: Context) -> str:
    run = context.run()
    if not run.evaluation_file.exists():
        _evaluate(run).write(run.evaluation_file)
    return run.name


def _evaluate(run: Run) -> Evaluation:
    from freshrank_models import checkpoint, passes

    plan, records, names = run.plan, run.workspace.records, run.plan.columns.labels
    labels, scores = passes.score(checkpoint.load(run.checkpoint), records, plan.holdout)
    comparison = None
    if plan.rival:
        rival = Run(run.workspace, plan.rival.run)
        comparison = Comparison(version=plan.rival.version, scores=None)
        if rival.plan.columns.model_dump_json() == plan.columns.model_dump_json():
            _, theirs = passes.score(checkpoint.load(rival.checkpoint), records, plan.holdout)
            comparison = Comparison(
                version=plan.rival.version,
                scores=_measure(names, labels, theirs),
                standard_error=metrics.auc_difference_error(labels[:, 0], scores[:, 0], theirs[:, 0]),
            )
    return Evaluation(
        rows=len(labels),
        positives=dict(zip(names, labels.sum(0).tolist(), strict=True)),
        candidate=_measure(names, labels, scores),
        rival=comparison,
    )


def _measure(names: Sequence[str], labels: metrics.Array, scores: metrics.Array) -> dict[str, Scores]:
    return {
        name: Scores(auc=metrics.auc(truth, got), log_loss=metrics.log_loss(truth, got), mean_score=got.mean())
        for name, truth, got in zip(names, labels.T, scores.T, strict=True)
    }
