"""Publishes a backtest as a CSV table, a plot and an MLflow run."""

import csv
from collections.abc import Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
from matplotlib.dates import ConciseDateFormatter
from matplotlib.figure import Figure

from freshrank.clients.registry import Registry
from freshrank.settings import Settings
from freshrank.spec import Spec
from freshrank.storage.files import staged_folder
from freshrank_jobs.experiments.backtest import Backtest


def experiment_name(spec: Spec) -> str:
    return f"{spec.name}.replay"  # No pipeline's name has a dot.


def publish(settings: Settings, spec: Spec, result: Backtest, full_retrain: bool) -> Path:
    """Write the table and the plot, log them to MLflow, and return their folder."""
    folder = settings.home / "replays" / f"{spec.name}-{datetime.now(UTC):%Y%m%dT%H%M%S%f}"
    title = (
        f"{spec.model.kind}{', from nothing' if full_retrain else ''}, {result.days[0].day} to {result.days[-1].day}"
    )
    with staged_folder(folder) as attempt:
        with (attempt / "days.csv").open("w", newline="") as file:
            table = csv.DictWriter(file, asdict(result.days[0]))
            table.writeheader()
            table.writerows(map(asdict, result.days))
        _plot(result, f"{spec.name}: {title}").savefig(attempt / "auc.png", dpi=120)
    series: dict[str, Sequence[float]] = {
        "next_day_auc": [day.auc for day in result.days],
        "frozen_auc": [day.frozen_auc for day in result.days],
        "mean_auc": result.means[:1],
        "mean_frozen_auc": result.means[1:],
        "pooled_auc": [result.pooled_auc],
        "pooled_frozen_auc": [result.pooled_frozen_auc],
    }
    parameters = spec.as_parameters() | {"full_retrain": str(full_retrain)}
    Registry(settings, experiment_name(spec)).log_backtest(title, parameters, series, folder)
    return folder


def _plot(result: Backtest, title: str) -> Figure:
    figure = Figure((8, 4), layout="constrained")
    axes = figure.add_subplot(title=title, ylabel="AUC on the day's rows")
    when = np.array([day.day for day in result.days], "datetime64[h]")
    axes.plot(when, [day.auc for day in result.days], "o-", label=f"retrained (mean {result.means[0]:.4f})")
    axes.plot(when, [d.frozen_auc for d in result.days], "s--", label=f"frozen (mean {result.means[1]:.4f})")
    axes.xaxis.set_major_formatter(ConciseDateFormatter(axes.xaxis.get_major_locator()))
    axes.grid(alpha=0.3)
    axes.legend()
    return figure
