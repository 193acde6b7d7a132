"""The steps of an experiment: `python -m freshrank_jobs.experiments.steps STEP FOLDER [NUMBER]`.

`extract` needs Spark, and `spark-submit` runs this same file for it. Each `replay` may run on a machine of its own.
"""

import argparse
import shutil
from dataclasses import dataclass
from pathlib import Path

from freshrank.errors import RefusedError, exiting_on_error
from freshrank.evaluation.comparison import Comparison
from freshrank.settings import load_settings
from freshrank.spec.loading import spec_text
from freshrank.startup import exit_with_parent, start_lean
from freshrank.state.experiments import AS_GIVEN
from freshrank_jobs.experiments.lab import Lab

TUNED = "tuned"


@dataclass(frozen=True)
class Findings:
    comparison: Comparison
    best_spec: str | None  # in YAML, from a search
    report: Path


def replay(lab: Lab, number: int) -> None:
    if lab.experiment.trials:
        from freshrank_jobs.experiments.search import run_trial

        run_trial(lab, number)
    else:
        lab.replay(*list(lab.experiment.variants.items())[number])


def conclude(lab: Lab) -> Findings:
    """Compare the variants, or a search's best trial with the spec as given. Then publish that, and clear up."""
    from freshrank_jobs.experiments.findings import publish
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


def main() -> None:
    start_lean()
    exit_with_parent()
    parser = argparse.ArgumentParser(description="Run one step of an experiment.")
    parser.add_argument("step", choices=["extract", "replay", "conclude"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("number", type=int, nargs="?", default=0)
    arguments = parser.parse_args()
    with exiting_on_error():
        lab = Lab(load_settings(), arguments.folder, lambda line: print(line, flush=True))
        if arguments.step == "extract":
            lab.extract()
        elif arguments.step == "replay":
            replay(lab, arguments.number)
        else:
            found = conclude(lab)
            print(
                found.comparison.verdict,
                f"The report is {found.report}, and in MLflow.",
                found.best_spec or "",
                sep="\n",
            )


if __name__ == "__main__":
    main()
