"""Publishes an experiment as an HTML report, and as an MLflow run with one nested run for each variant and trial."""

import base64
import io
import json
import textwrap
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure

from freshrank.clients.registry import Registry
from freshrank.evaluation.comparison import Comparison
from freshrank.evaluation.metrics import METRICS
from freshrank.links import REPORT
from freshrank.settings import Settings
from freshrank.spec import Spec
from freshrank.state.events import Event
from freshrank.state.experiments import Experiment
from freshrank.state.opening import open_workspace
from freshrank.storage.files import staged_folder
from freshrank_jobs.experiments.search import Tried, changed
from freshrank_jobs.report.page import templates

LONGEST_LABEL = 48


def publish(
    settings: Settings,
    experiment: Experiment,
    variants: Mapping[str, Spec],
    comparison: Comparison,
    trials: Sequence[Tried],
    best_spec: str | None,
) -> Path:
    """Return the report's path."""
    name, days, metric = experiment.spec.name, experiment.judged_days, comparison.metric
    title = f"{'tune' if trials else 'compare'}, {days[0]} to {days[-1]}"
    folder = settings.home / "experiments" / f"{name}-{datetime.now(UTC):%Y%m%dT%H%M%S%f}"
    heading = METRICS[metric].heading
    page = templates(__package__).get_template("findings.html")
    with staged_folder(folder) as attempt:
        shown = {"comparison": comparison, "heading": heading, "trials": trials, "best_spec": best_spec}
        html = page.render(shown, title=f"{name}: {title}", plot=_plot(comparison, str(heading)), dumps=json.dumps)
        (attempt / REPORT).write_text(html, encoding="utf-8")
        if best_spec:
            (attempt / "best.yaml").write_text(best_spec, encoding="utf-8")
    registry = Registry(settings, f"{name}.experiments")
    parent = registry.log_backtest(title, {"metric": metric, "winner": comparison.winner or "none"}, {}, folder)
    for variant in comparison.variants:
        series = {f"daily_{metric}": [day.value for day in variant.days], "daily_gain": [d.gain for d in variant.days]}
        series |= {
            metric: [variant.value],
            "gain": [variant.gain],
            "gain_low": [variant.low],
            "gain_high": [variant.high],
        }
        registry.log_backtest(variant.name, variants[variant.name].as_parameters(), series, parent=parent)
    for trial in trials:
        parameters = changed(experiment.spec, trial.changes).as_parameters() | {"outcome": trial.outcome}
        registry.log_backtest(f"trial {trial.number}", parameters, {f"search_{metric}": [trial.value]}, parent=parent)
    ended = Event(kind="experiment", title=title, detail=comparison.verdict, mlflow_page=registry.page_of_run(parent))
    ended.record(open_workspace(settings, name))
    return folder / REPORT


def _plot(comparison: Comparison, heading: str) -> str:
    """Return a PNG in base 64."""
    figure = Figure((11, 4.2), layout="constrained")
    levels, gains = figure.subplots(1, 2, sharex=True)
    lines, labels = [], []
    for at, variant in enumerate(each for each in comparison.variants if each.days):
        when = np.array([day.day for day in variant.days], "datetime64[h]")
        lines += levels.plot(when, [day.value for day in variant.days], "o-", color=f"C{at}")
        labels.append(textwrap.fill(variant.name, LONGEST_LABEL, max_lines=3))
        if at:
            margins = [2 * day.error for day in variant.days]
            gains.errorbar(when, [day.gain for day in variant.days], margins, fmt="o-", capsize=3, color=f"C{at}")
    gains.axhline(0, color="C0")
    for axes, title in ((levels, f"{heading} on each day"), (gains, "Gain over the first, ± two standard errors")):
        axes.set_title(title)
        axes.grid(alpha=0.3)
        axes.xaxis.set_major_locator(AutoDateLocator(minticks=1, maxticks=8))
        axes.xaxis.set_major_formatter(ConciseDateFormatter(axes.xaxis.get_major_locator()))
    for text in figure.legend(lines, labels, loc="outside lower center", ncols=3).get_texts():
        text.set_parse_math(False)
    figure.savefig(image := io.BytesIO(), format="png", dpi=120)
    return base64.b64encode(image.getvalue()).decode()
