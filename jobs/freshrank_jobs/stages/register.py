"""Makes the run a version in MLflow, whatever its verdict, with all that is needed to compare it with others."""

from freshrank.gate import Evaluation, Verdict
from freshrank.history import work_done
from freshrank.plan import Plan
from freshrank.runs import Registration, Run, Training
from freshrank_jobs.stages.context import Context


def register(context: Context) -> str:
    run = context.run()
    verdict = Verdict.read(run.verdict_file)
    tags = {
        "day": run.plan.day,
        "run": run.name,
        "outcome": "passed" if verdict.passed else "refused",
        "reason": verdict.reason,
    }
    with run.workspace.lock("register"):
        version = context.registry().register(run.export, tags, _parameters(run.plan), _metrics(run))
    Registration(version=version).write(run.registration_file)
    return run.name


def log_costs(context: Context) -> None:
    """Adds the time and memory of the stages that have ended, and the profile if one was taken."""
    run, costs = context.run(), {}
    for stage, attempt in work_done(run.workspace, run.plan.day, run.name).items():
        costs[f"seconds.{stage}"] = attempt.seconds or 0
        if attempt.peak_bytes:
            costs[f"peak_mb.{stage}"] = round(attempt.peak_bytes / 1e6)
    context.registry().add_to_run(Registration.read(run.registration_file).version, costs, run.profile)


def _parameters(plan: Plan) -> dict[str, str]:
    values = {
        "day": plan.day,
        "train.batch_size": plan.batch_size,
        "lineage.start": plan.start,
        "lineage.parent": plan.parent.version if plan.parent else "none",
        "lineage.rival": plan.rival.version if plan.rival else "none",
        "lineage.learnt": f"{plan.train[0].id} to {plan.train[-1].id}" if plan.train else "nothing new",
        "lineage.held_out": f"{plan.holdout[0].id} to {plan.holdout[-1].id}",
        "lineage.quarantined": [day for day, reason in plan.coverage.skipped.items() if reason == "quarantine"],
    }
    return plan.spec.as_parameters() | {key: str(value) for key, value in values.items()}


def _metrics(run: Run) -> dict[str, float]:
    plan, evaluation, training = run.plan, Evaluation.read(run.evaluation_file), Training.read(run.training_file)
    main = plan.spec.main_label
    values = {
        "auc": evaluation.candidate[main].auc,
        "rows.read": plan.rows_read,
        "rows.rejected": sum(plan.rows_rejected.values()),
        "rows.trained": training.rows,
        "rows.held_out": evaluation.rows,
        "train.loss": training.loss,
        "train.keys": training.keys,
        "train.rows_per_second": training.rows_per_second,
        "train.input_wait": training.input_wait,
        "train.gpu_busy": training.gpu_busy,
        "train.passes": training.passes,
    }
    for label, scores in evaluation.candidate.items():
        values |= {f"{label}.{name}": value for name, value in scores}
        values[f"{label}.rate"] = evaluation.positives[label] / evaluation.rows
    if evaluation.rival and evaluation.rival.scores:
        values["rival_auc"] = evaluation.rival.scores[main].auc
    return values
