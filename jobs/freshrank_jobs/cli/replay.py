"""`freshrank replay` runs a backtest and prints its table."""

import logging
from collections.abc import Sequence
from pathlib import Path

from rich.table import Table

from freshrank.logs.input_files import InputFiles
from freshrank.periods import Period
from freshrank.settings import Settings
from freshrank.spec import Spec
from freshrank_jobs.cli.console import progress, results
from freshrank_jobs.experiments.scores import scores_file
from freshrank_jobs.local.output import output_to
from freshrank_jobs.local.spark_session import quiet_spark


def replay_days(
    settings: Settings, spec: Spec, days: Sequence[Period], full_retrain: bool, scores: Path | None = None
) -> None:
    quiet_spark(settings, InputFiles.find(spec, days[-1]).size)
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
    folder = report.publish(settings, spec, result, full_retrain)
    progress.print(f"The table and a plot are in {folder}, and in MLflow's experiment {report.experiment_name(spec)}.")
