"""`freshrank replay`, `compare` and `tune` run the production stages over past days, in this process."""

import logging
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock, Timeout
from rich.console import Console
from rich.table import Table
from rich.text import Text

from freshrank.errors import FreshrankError
from freshrank.labels.metrics import METRICS
from freshrank.periods import Period
from freshrank.settings import Settings
from freshrank.spec import Spec
from freshrank.startup import output_to
from freshrank.state.experiments import Experiment
from freshrank_jobs.cli.console import print_json, progress, results, table_of_figures
from freshrank_jobs.experiments.lab import Lab
from freshrank_jobs.experiments.scores import scores_file
from freshrank_jobs.experiments.stages import Findings, findings_of, run_replay


def replay_days(
    settings: Settings, spec: Spec, days: Sequence[Period], full_retrain: bool, scores: Path | None = None
) -> None:
    logging.basicConfig(format="%(asctime)s %(message)s")
    with output_to(settings.log_file("replay")) as terminal, scores_file(scores) as keep:
        from freshrank_jobs.experiments import report
        from freshrank_jobs.experiments.backtest import backtest

        result = backtest(settings, spec, days, full_retrain, lambda line: print(line, file=terminal, flush=True), keep)

    table = Table("day", "model of", box=None, pad_edge=False)
    for heading in ("rows", "AUC", "frozen", "gain"):
        table.add_column(heading, justify="right")
    lines = [(day.day, day.model_day, day.rows, day.auc, day.frozen_auc) for day in result.days]
    total = sum(day.rows for day in result.days)
    for day, model, rows, ours, frozen in (*lines, ("mean", "", total, *result.means)):
        table.add_row(day, model, f"{rows:,}", f"{ours:.4f}", f"{frozen:.4f}", f"{ours - frozen:+.4f}")
    table.add_row("pooled", "", f"{total:,}", f"{result.pooled_auc:.4f}", f"{result.pooled_frozen_auc:.4f}")
    results.print(table)
    folder = report.publish_replay(settings, spec, result, full_retrain)
    progress.print(f"The table and a plot are in {folder}, and in MLflow's experiment {report.experiment_name(spec)}.")


def compare_variants(settings: Settings, experiment: Experiment, as_json: bool) -> None:
    found = _run(settings, experiment)
    _show(found, progress if as_json else results)
    if as_json:
        print_json(found.comparison, report=str(found.report))


def tune_spec(settings: Settings, experiment: Experiment) -> None:
    _show(found := _run(settings, experiment), progress)
    print(found.best_spec, end="")


def _run(settings: Settings, experiment: Experiment) -> Findings:
    experiment.require_logs()
    logging.basicConfig(format="%(asctime)s %(message)s")
    try:
        lock = FileLock(experiment.folder(settings) / "lock").acquire(blocking=False)
    except Timeout:
        raise FreshrankError(
            "The same experiment is running already. Wait for it, or stop it and go on here."
        ) from None
    with lock, output_to(settings.log_file("experiment")) as terminal:
        lab = Lab(settings, experiment.begin(settings), lambda line: print(line, file=terminal, flush=True))
        if lab.is_extracted:
            lab.tell("Going on where this experiment was stopped.")
        else:
            lab.extract()
        for number in range(experiment.replays):
            run_replay(lab, number)
        return findings_of(lab)


def _show(found: Findings, console: Console) -> None:
    first, *others = found.comparison.variants
    table = table_of_figures(
        "variant", str(METRICS[found.comparison.metric].heading), "gain", "95% interval", "days up"
    )
    table.add_row(Text(first.name), f"{first.value:.4f}")
    for each in (each for each in others if not each.problem):
        interval, up = f"{each.low:+.4f} to {each.high:+.4f}", sum(day.gain > 0 for day in each.days)
        table.add_row(Text(each.name), f"{each.value:.4f}", f"{each.gain:+.4f}", interval, f"{up} of {len(each.days)}")
    console.print(table)
    for each in (each for each in others if each.problem):
        console.print(f"{each.name} was not compared. {each.problem}")
    console.print(found.comparison.verdict)
    progress.print(f"Each day's figures are in {found.report}, and in MLflow.")
