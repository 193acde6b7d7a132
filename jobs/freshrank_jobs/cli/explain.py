"""`freshrank explain` shows what each feature is worth to the live model, and where that model is worst."""

from rich.text import Text

from freshrank.errors import PermanentError
from freshrank.evaluation.results import Evaluation, Explanation
from freshrank.evaluation.scored import find_bursts
from freshrank.settings import Settings
from freshrank.spec import Spec
from freshrank.startup import output_to
from freshrank.state.releases import ReleaseLog
from freshrank.state.runs import Run
from freshrank.state.workspace import open_workspace
from freshrank_jobs.cli.console import print_json, results, table_of_figures


def explain_live(settings: Settings, spec: Spec, as_json: bool) -> None:
    workspace = open_workspace(settings, spec.name)
    if (live := ReleaseLog(workspace).live) is None:
        raise PermanentError(f"No model of {spec.name} is live. `freshrank run` makes one.")
    run = Run(workspace, live.run)
    found = run.require(Evaluation).explanation or _explained_now(settings, run, live.version)
    if as_json:
        print_json(found, version=live.version)
        return
    results.print(f"Version {live.version} has an AUC of {found.auc:.4f} on {found.rows:,} rows of its holdout.\n")
    table = table_of_figures("feature", "AUC lost when shuffled", "95% interval")
    for worth in found.features:
        table.add_row(Text(worth.name), f"{worth.auc_drop:.4f}", f"{worth.low:.4f} to {worth.high:.4f}")
    results.print(table)
    if found.not_shuffled:
        results.print(f"{found.not_shuffled:,} more features seem less useful, and were not shuffled.")
    if found.worst_slices:
        table = table_of_figures("where it is worst", "rows", "AUC", "score / rate")
        for weak in found.worst_slices:
            figures = f"{weak.rows:,}", f"{weak.auc:.4f} ± {weak.margin:.4f}", f"{weak.calibration:.3f}"
            table.add_row(Text(f"{weak.feature}: {weak.value:.80}"), *figures)
        results.print("", table)


def _explained_now(settings: Settings, run: Run, version: int) -> Explanation:
    """Explain a model whose run stored no explanation."""
    plan, workspace = run.plan, run.workspace
    with output_to(settings.log_file("explain")):
        from freshrank_jobs.training.importance import explain
        from freshrank_jobs.training.served_model import from_any_copy
        from freshrank_models.scorer import Scorer

        kept = [part for part in (*plan.train, *plan.holdout) if workspace.revision(part.day, part.revision).exists()]
        if plan.holdout[0] not in kept or (ranker := from_any_copy(run, version, settings)) is None:
            raise PermanentError(f"Version {version} or its holdout is past its retention. The next run is explained.")
        bursts = find_bursts(plan.spec, workspace.records, plan.holdout, kept[: -len(plan.holdout)])
        return explain(run, Scorer(ranker, workspace.records, settings.cache_size, bursts))
