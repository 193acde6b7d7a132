"""Publishes a replay or an experiment: as files under the home, and as a run in MLflow."""

import csv
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path

from markupsafe import Markup

from freshrank.clients.registry import Registry
from freshrank.evaluation.comparison import Comparison
from freshrank.labels.metrics import METRICS
from freshrank.links import REPORT
from freshrank.operations.plots import LIGHT, Point, daily_plot
from freshrank.settings import Settings
from freshrank.spec import Spec
from freshrank.state.experiments import Experiment
from freshrank.state.journal import Event
from freshrank.state.workspace import open_workspace
from freshrank.storage.files import staged_folder
from freshrank_jobs.experiments.backtest import Backtest
from freshrank_jobs.experiments.search import Tried, changed
from freshrank_jobs.report import templates

_PLOT_PAGE = Markup(
    '<!doctype html><meta charset="utf-8"><style>{}</style><body style="font: 14px system-ui; max-width: 40em">'
    '<div class="plots">{}</div>'
)


def experiment_name(spec: Spec) -> str:
    return f"{spec.name}.replay"  # No pipeline's name has a dot.


def publish_replay(settings: Settings, spec: Spec, result: Backtest, full_retrain: bool) -> Path:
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
        lines = {
            f"retrained (mean {result.means[0]:.4f})": {day.day: Point(day.auc) for day in result.days},
            f"frozen (mean {result.means[1]:.4f})": {day.day: Point(day.frozen_auc) for day in result.days},
        }
        plot = Markup().join(daily_plot(f"{spec.name}: {title}. AUC on each day's rows", ".3f", lines))
        (attempt / "auc.html").write_text(_PLOT_PAGE.format(LIGHT, plot), encoding="utf-8")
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


def publish(
    settings: Settings,
    experiment: Experiment,
    variants: Mapping[str, Spec],
    comparison: Comparison,
    trials: Sequence[Tried],
    best_spec: str | None,
) -> Path:
    """Write the report, and return its path. MLflow gets a run, with a nested one for each variant and trial."""
    name, days, metric = experiment.spec.name, experiment.judged_days, comparison.metric
    title = f"{'tune' if trials else 'compare'}, {days[0]} to {days[-1]}"
    folder = settings.home / "experiments" / f"{name}-{datetime.now(UTC):%Y%m%dT%H%M%S%f}"
    heading = METRICS[metric].heading
    page = templates(__package__).get_template("report.html")
    with staged_folder(folder) as attempt:
        shown = {"comparison": comparison, "heading": heading, "trials": trials, "best_spec": best_spec}
        html = page.render(shown, title=f"{name}: {title}", plots=_plots(comparison, str(heading)), dumps=json.dumps)
        (attempt / REPORT).write_text(html, encoding="utf-8")
        if best_spec:
            (attempt / "best.yaml").write_text(best_spec, encoding="utf-8")
    registry = Registry(settings, f"{name}.experiments")
    parent = registry.log_backtest(title, {"metric": metric, "winner": comparison.winner or "none"}, {}, folder)
    for variant in comparison.variants:
        series = {f"daily_{metric}": [day.value for day in variant.days], "daily_gain": [d.gain for d in variant.days]}
        totals = {metric: variant.value, "gain": variant.gain, "gain_low": variant.low, "gain_high": variant.high}
        series |= {key: [value] for key, value in totals.items()}
        registry.log_backtest(variant.name, variants[variant.name].as_parameters(), series, parent=parent)
    for trial in trials:
        parameters = changed(experiment.spec, trial.changes).as_parameters() | {"outcome": trial.outcome}
        registry.log_backtest(f"trial {trial.number}", parameters, {f"search_{metric}": [trial.value]}, parent=parent)
    ended = Event(kind="experiment", title=title, detail=comparison.verdict, mlflow_page=registry.page_of_run(parent))
    ended.record(open_workspace(settings, name))
    return folder / REPORT


def _plots(comparison: Comparison, heading: str) -> list[Markup]:
    variants = [variant for variant in comparison.variants if variant.days]
    levels = {variant.name: {day.day: Point(day.value) for day in variant.days} for variant in variants}
    gains = {variant.name: {day.day: Point.around(day.gain, day.error) for day in variant.days} for variant in variants}
    return [
        *daily_plot(f"{heading} on each day", ".3f", levels),
        *daily_plot("Gain over the first, ± two standard errors", "+.3f", gains, shown=[0]),
    ]
