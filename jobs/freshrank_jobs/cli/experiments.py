"""`freshrank compare` and `freshrank tune` run an experiment's steps in this process."""

import logging

from filelock import FileLock, Timeout
from rich.console import Console
from rich.text import Text

from freshrank.errors import FreshrankError
from freshrank.evaluation.metrics import METRICS
from freshrank.logs.input_files import InputFiles
from freshrank.settings import Settings
from freshrank.state.experiments import Experiment
from freshrank_jobs.cli.console import print_json, progress, results, table_of_figures
from freshrank_jobs.experiments.lab import Lab
from freshrank_jobs.experiments.steps import Findings, conclude, replay
from freshrank_jobs.local.output import output_to
from freshrank_jobs.local.spark_session import quiet_spark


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
            quiet_spark(settings, InputFiles.find(experiment.spec, experiment.days[-1]).size)
            lab.extract()
        for number in range(experiment.replays):
            replay(lab, number)
        return conclude(lab)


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
