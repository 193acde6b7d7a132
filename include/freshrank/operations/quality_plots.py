"""Draws live quality as SVG with no script, for a run's report and for Airflow's Models page."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from freshrank.evaluation.live_quality import LiveQuality


@dataclass(frozen=True)
class Point:
    at: int  # the period's position
    value: float
    low: float = math.nan
    high: float = math.nan
    is_alarming: bool = False


@dataclass(frozen=True)
class Plot:
    title: str
    form: str
    points: list[Point]
    shown: tuple[float, ...] = ()  # values that the axis must reach

    @property
    def ticks(self) -> list[float]:
        values = [*self.shown, *(each for p in self.points for each in (p.value, p.low, p.high) if math.isfinite(each))]
        span = max(max(values) - min(values), 0.002)
        step = next(s for s in (m * 10 ** math.floor(math.log10(span / 4)) for m in (1, 2, 5, 10)) if span <= 4 * s)
        return [at * step for at in range(math.floor(min(values) / step), math.floor(max(values) / step) + 2)]


def quality_plots(days: Sequence[LiveQuality]) -> Markup:
    aucs, skews, gains = [], [], []
    for at, day in enumerate(days):
        if day.scores and math.isfinite(day.auc):
            margin = 2 * day.scores.auc_error
            aucs.append(Point(at, day.auc, day.auc - margin, day.auc + margin, bool(day.fall)))
        if day.skews:
            skews.append(Point(at, day.skew_share, is_alarming=bool(day.skew)))
        if readout := day.readout:
            gains.append(Point(at, readout.gain, readout.low, readout.high, readout.call == "worse"))
    plots = [
        Plot("AUC of the live model on each new day", ".3f", aucs),
        Plot("Logged scores that differ from recomputed ones", ".1%", skews, (0, 0.04)),
        Plot("The challenger's gain in click rate so far", "+.1%", gains, (0,)),
    ]
    templates = Environment(loader=PackageLoader(__package__, ""), autoescape=True, undefined=StrictUndefined)
    template = templates.get_template("quality_plots.html")
    return Markup(template.render(days=days, plots=[each for each in plots if each.points], format=format))
