"""Makes the run a version in MLflow, whatever its verdict, with all that is needed to compare it with others."""

from functools import partial

from freshrank.evaluation.gate import ERRORS, Verdict
from freshrank.evaluation.results import BASELINE, CANDIDATE, Evaluation, Probe
from freshrank.labels.metrics import METRICS
from freshrank.lifecycle.plan import Plan
from freshrank.lifecycle.versions import Version, VersionOutcome
from freshrank.stages import EVALUATION, MODEL, VERDICT
from freshrank.state.runs import Epochs, Registration, Retirement, Training, Versions
from freshrank_jobs.context import Context
from freshrank_jobs.mlflow_model.model_files import write_model_files


def register(context: Context) -> str:
    run = context.run(MODEL)
    if run.has(Retirement) or run.has(Registration):
        return run.name
    verdict, training = context.run(VERDICT).require(Verdict), run.require(Training)
    outcome: VersionOutcome = "passed" if verdict.passed else "refused"
    tags = {"day": run.plan.day, "run": run.name, "outcome": outcome, "reason": verdict.reason}
    metrics = _metrics(run.plan, context.run(EVALUATION).require(Evaluation), training)
    parameters = _parameters(run.plan, training) | {
        "trained_on.device": training.device,
        "trained_on.workers": str(training.workers),
    }
    curves = {"train.loss_curve": training.loss_curve}
    curves["train.held_back_loss"] = list(enumerate(epochs.held_back_losses, 1)) if (epochs := run.get(Epochs)) else []
    registry = context.registry()
    with run.workspace.lease("register"), run.export.on_disk() as export:
        beside = partial(write_model_files, run.plan.spec, run.require(Probe))
        number = registry.register(export, beside, tags, parameters, metrics, curves)
        registration = Registration(version=number, page=registry.page_of(number))
        with run.workspace.transaction():
            Versions(run.workspace).add(Version(number, run.plan.day, run.name, outcome, verdict.reason))
            run.put(registration)
    return run.name


def _parameters(plan: Plan, training: Training) -> dict[str, str]:
    values = {
        "day": plan.day,
        "train.batch_size": training.batch_size or plan.batch_size,
        "lineage.start": plan.start,
        "lineage.parent": plan.parent.version if plan.parent else "none",
        "lineage.rival": plan.baseline.version if plan.baseline else "none",
        "lineage.anchor": plan.best_baseline.version if plan.best_baseline else "none",
        "lineage.learnt": f"{plan.train[0].id} to {plan.train[-1].id}" if plan.train else "nothing new",
        "lineage.held_out": f"{plan.holdout[0].id} to {plan.holdout[-1].id}",
        "lineage.unlearnt": list(plan.unlearnt),
        "lineage.quarantined": [day for day, reason in plan.coverage.skipped.items() if reason == "quarantine"],
    }
    values |= {f"{key}.version": version for key, version in plan.table_versions.items()}
    return plan.spec.as_parameters() | {key: str(value) for key, value in values.items()}


def _metrics(plan: Plan, evaluation: Evaluation, training: Training) -> dict[str, float]:
    values = {
        "auc": evaluation.main[CANDIDATE].auc,
        "rows.read": plan.rows_read,
        "rows.filtered": plan.rows_filtered,
        "rows.duplicates": plan.rows_duplicated,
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
        "train.epochs": training.epochs,
    }
    for label, models in evaluation.results.items():
        values |= {f"{label}.{name}": models[CANDIDATE][name] for name in METRICS}
    if BASELINE in evaluation.main:
        candidate, baseline = evaluation.main[CANDIDATE], evaluation.main[BASELINE]
        values["rival_auc"] = baseline.auc
        for metric in {"auc", plan.spec.gate.metric}:
            # MLflow lists capitals first, and two days' own AUCs are of different rows and cannot be compared.
            name = f"{metric.upper().replace('@', ' at ')} gain over live"
            values |= {
                name: candidate[metric] - baseline[metric],
                f"{name} margin": ERRORS * baseline.error_of_gap(metric),
            }
    return values
