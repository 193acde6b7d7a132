"""The stages of an experiment, which share its folder. Each `replay` may run on a machine of its own."""

import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from freshrank.errors import RefusedError
from freshrank.evaluation.comparison import Comparison
from freshrank.spec.loading import spec_text
from freshrank.state.experiments import AS_GIVEN
from freshrank_jobs.context import Context
from freshrank_jobs.experiments.lab import Lab

TUNED = "tuned"


@dataclass(frozen=True)
class Findings:
    comparison: Comparison
    best_spec: str | None  # in YAML, from a search
    report: Path


def extract(context: Context) -> str:
    _lab(context).extract()
    return context.source


def replay(context: Context) -> str:
    run_replay(_lab(context), context.number)
    return context.source


def conclude(context: Context) -> str:
    findings = findings_of(_lab(context))
    lines = findings.comparison.verdict, f"The report is {findings.report}, and in MLflow.", findings.best_spec or ""
    return "\n".join(lines)


def _lab(context: Context) -> Lab:
    return Lab(context.settings, Path(context.source), partial(print, flush=True), context.has_spark)


def run_replay(lab: Lab, number: int) -> None:
    if lab.experiment.trials:
        from freshrank_jobs.experiments.search import run_trial

        run_trial(lab, number)
    else:
        lab.replay(*list(lab.experiment.variants.items())[number])


def findings_of(lab: Lab) -> Findings:
    """Compare the variants, or a search's best trial with the spec as given. Then publish that, and clear up."""
    from freshrank_jobs.experiments.report import publish
    from freshrank_jobs.experiments.search import changed, chosen, tried

    experiment, variants, best_spec = lab.experiment, lab.experiment.variants, None
    if trials := tried(lab) if experiment.trials else []:
        if not trials[0].value:
            raise RefusedError("No trial gave a model that passed the gate. `freshrank replay` shows why.")
        variants = {AS_GIVEN: experiment.spec, TUNED: changed(experiment.spec, changes := chosen(lab, trials).changes)}
        for name, spec in variants.items():
            lab.replay(name, spec)
        if not lab.has_scores(experiment.spec):
            variants = dict(reversed(variants.items()))
        best_spec = spec_text(experiment.file, changes)
    comparison = lab.compared(variants, experiment.judged_days)
    report = publish(lab.settings, experiment, variants, comparison, trials, best_spec)
    shutil.rmtree(lab.folder)
    return Findings(comparison, best_spec, report)
