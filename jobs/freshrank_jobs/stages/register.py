"""Makes the run a version in MLflow, whatever its verdict, with all that is needed to compare it with others."""

from freshrank.bulk import on_disk
from freshrank.evaluation import CANDIDATE, RIVAL, Evaluation
from freshrank.gate import Verdict
from freshrank.plan import Plan
from freshrank.runs import Registration, Run, Training
from freshrank_jobs.stages.context import Context

LOGGED = ("auc", "user_auc", "log_loss", "normalised_entropy", "calibration", "mean_score", "rate")


def register(context: Context) -> str:
    run, registry = context.run(), context.registry()
    if run.retirement_file.exists():
        return run.name
    verdict = Verdict.read(run.verdict_file)
    tags = {
        "day": run.plan.day,
        "run": run.name,
        "outcome": "passed" if verdict.passed else "refused",
        "reason": verdict.reason,
    }
    training = Training.read(run.training_file)
    parameters = _parameters(run.plan) | {
        "trained_on.device": training.device,
        "trained_on.workers": str(training.workers),
    }
    with run.workspace.lock("register"), on_disk(run.export) as export:
        version = registry.register(export, run.probe_file, tags, parameters, _metrics(run, training))
    Registration(version=version, page=registry.page_of(version)).write(run.registration_file)
    return run.name


def _parameters(plan: Plan) -> dict[str, str]:
    values = {
        "day": plan.day,
        "train.batch_size": plan.batch_size,
        "lineage.start": plan.start,
        "lineage.parent": plan.parent.version if plan.parent else "none",
        "lineage.rival": plan.rival.version if plan.rival else "none",
        "lineage.anchor": plan.anchor.version if plan.anchor else "none",
        "lineage.learnt": f"{plan.train[0].id} to {plan.train[-1].id}" if plan.train else "nothing new",
        "lineage.held_out": f"{plan.holdout[0].id} to {plan.holdout[-1].id}",
        "lineage.quarantined": [day for day, reason in plan.coverage.skipped.items() if reason == "quarantine"],
    }
    return plan.spec.as_parameters() | {key: str(value) for key, value in values.items()}


def _metrics(run: Run, training: Training) -> dict[str, float]:
    plan, evaluation = run.plan, Evaluation.read(run.evaluation_file)
    values = {
        "auc": evaluation.main[CANDIDATE].auc,
        "rows.read": plan.rows_read,
        "rows.filtered": plan.rows_filtered,
        "rows.rejected": sum(plan.rows_rejected.values()),
        "rows.trained": training.rows,
        "rows.left_out": plan.rows_left_out,
        "rows.held_out": plan.holdout_rows,
        "train.loss": training.loss,
        "train.keys": training.keys,
        "train.rows_per_second": training.rows_per_second,
        "train.input_wait": training.input_wait,
        "train.gpu_busy": training.gpu_busy,
        "train.passes": training.passes,
    }
    for label, models in evaluation.results.items():
        values |= {f"{label}.{name}": getattr(models[CANDIDATE], name) for name in LOGGED}
    if RIVAL in evaluation.main:
        values["rival_auc"] = evaluation.main[RIVAL].auc
    return values
