"""Draws plots as SVG with no script, for the reports and for Airflow's Models page."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pygal
from markupsafe import Markup

from freshrank.evaluation.gate import ERRORS
from freshrank.evaluation.live_quality import LiveQuality
from freshrank.evaluation.results import BASELINE, CANDIDATE, Evaluation
from freshrank.periods import Period

# The page that shows a plot includes this, and sets the three colours. LIGHT does so for a white page.
STYLE = Markup("""
.plots { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(100%, 320px), 1fr)); gap: 1em 1.5em }
.plots figure { margin: 0 } .plots figcaption { font-weight: 600 } .plots svg { width: 100%; margin: 0; font-size: 12px }
.plots .background, .plots .tooltip, .plots .axis.x .guides path { display: none }
.plots text { fill: currentColor; opacity: .8 } .plots .axis.y text { text-anchor: end } .plots .axis.x text, .plots .title { text-anchor: middle }
.plots .axis path { fill: none; stroke: currentColor; opacity: .15 }
.plots .color-0 { color: var(--first) } .plots .color-1 { color: var(--second) } .plots .series rect { fill: none }
.plots .series path { fill: none; stroke: currentColor; stroke-width: 1.5 } .plots .dot { fill: currentColor }
.plots .color-2 { color: #2a8a4a } .plots .color-3 { color: #9448b0 } .plots .color-4 { color: #c2407a } .plots .color-5 { color: #12858f }
.plots .square .color-2 { color: inherit } .plots .square .color-2 path { stroke-dasharray: 3; stroke-width: 1; opacity: .4 }
.plots figure > span { display: inline-block; margin-right: .6em; overflow-wrap: anywhere }
.plots .ci polyline { fill: none; stroke: currentColor; stroke-width: 1; opacity: .45 }
""")  # noqa: E501
LIGHT = Markup("html { --first: #1f66c1; --second: #c96a10; --bad: #b3261e }") + STYLE
MOST_LABELS = 4
Curve = list[tuple[float, float]]


@dataclass(frozen=True)
class Point:
    value: float
    low: float = math.nan
    high: float = math.nan
    is_alarming: bool = False

    @classmethod
    def around(cls, value: float, standard_error: float, is_alarming: bool = False) -> "Point":
        return cls(value, value - ERRORS * standard_error, value + ERRORS * standard_error, is_alarming)


def offline_plots(evaluations: Mapping[Period, Evaluation], refused: Sequence[Period]) -> list[Markup]:
    candidates, baselines, gains = {}, {}, {}
    for day, evaluation in evaluations.items():
        candidates[day] = Point(auc := evaluation.main[CANDIDATE].auc, is_alarming=day in refused)
        if live := evaluation.main.get(BASELINE):
            baselines[day], gains[day] = Point(live.auc), Point.around(auc - live.auc, live.gap_error, day in refused)
    return [
        *daily_plot("Gain in AUC over the live model", "+.3f", {"gain": gains}, shown=[0]),
        *daily_plot("AUC on each day's holdout", ".3f", {"the day's model": candidates, "the live model": baselines}),
    ]


def quality_plots(days: Sequence[LiveQuality]) -> list[Markup]:
    aucs, skews, gains = {}, {}, {}
    for day in days:
        if day.scores:
            aucs[day.day] = Point.around(day.auc, day.scores.auc_error, bool(day.fall))
        skews[day.day] = Point(day.skew_share, is_alarming=bool(day.skew))
        if readout := day.readout:
            gains[day.day] = Point(readout.gain, readout.low, readout.high, readout.call == "worse")
    return [
        *daily_plot("AUC of the live model on each new day", ".3f", {"AUC": aucs}),
        *daily_plot("Logged scores that differ from recomputed ones", ".1%", {"share": skews}, shown=[0, 0.04]),
        *daily_plot("The challenger's gain in click rate so far", "+.1%", {"gain": gains}, shown=[0]),
    ]


def square_plot(title: str, axes: tuple[str, str], top: float, curves: Mapping[str, Curve]) -> Markup:
    """Draw up to two curves and the diagonal, on axes that both go from 0 to `top`."""
    chart = pygal.XY(_canvas(), height=300, range=(0, top), xrange=(0, top), x_title=axes[0], y_title=axes[1])
    chart.config(show_dots=False, min_scale=3, max_scale=6, value_formatter="{:.3g}".format)
    for curve in [*curves.values(), [], []][:2]:  # The diagonal's style is that of the third.
        chart.add("", curve)
    chart.add("", [(0, 0), (top, top)])
    return _figure(title, chart, list(curves), "square")


def daily_plot(
    title: str, form: str, series: Mapping[str, Mapping[Period, Point]], shown: Sequence[float] = ()
) -> list[Markup]:
    """Draw a line for each series, or nothing if there is no point. The axis reaches the values in `shown`."""
    series = {name: {day: p for day, p in line.items() if math.isfinite(p.value)} for name, line in series.items()}
    if not (days := sorted({day for line in series.values() for day in line})):
        return []
    reached = (value for line in series.values() for p in line.values() for value in (p.value, p.low, p.high))
    values = [*shown, *filter(math.isfinite, reached)]
    room = max((max(values) - min(values)) / 20, 0.003)
    chart = pygal.Line(_canvas(), height=190)
    chart.config(range=(min(values) - room, max(values) + room), min_scale=3, max_scale=6, truncate_label=-1)
    chart.config(value_formatter=lambda value: format(value, form), show_minor_x_labels=False, allow_interruptions=True)
    chart.x_labels = labels = [day[5:] for day in days]
    chart.x_labels_major = labels[:: -math.ceil(len(labels) / MOST_LABELS)]
    for name, line in series.items():
        points = {day: _drawn(point, f"{day}, {name}: {point.value:{form}}") for day, point in line.items()}
        chart.add(name, [points.get(day) for day in days], dots_size=3 if len(days) <= 30 else 2)
    return [_figure(title, chart, list(series) if len(series) > 1 else [])]


def _canvas() -> Any:
    bare = {"css": [], "js": [], "disable_xml_declaration": True, "show_legend": False}
    return pygal.Config(width=380, margin=6, margin_right=24, **bare)


def _figure(title: str, chart: Any, names: Sequence[str], kind: str = "daily") -> Markup:
    chart.add_xml_filter(_without_script)
    svg = Markup(chart.render(is_unicode=True))
    key = Markup(" ").join(Markup('<span class="color-{}">● {}</span>').format(*pair) for pair in enumerate(names))
    image = Markup('<div class="{}" role="img" aria-label="{}">{}</div>').format(kind, title, svg)
    return Markup("<figure><figcaption>{}</figcaption>{}{}</figure>").format(title, image, key)


def _without_script(svg: Any) -> Any:
    """pygal writes its settings into a script, and its own name as the title."""
    for tag in ("defs", "title"):
        svg.remove(svg.find(tag))
    return svg


def _drawn(point: Point, label: str) -> dict[str, object]:
    drawn: dict[str, object] = {"value": point.value, "label": label}
    if math.isfinite(point.high - point.low):
        drawn["ci"] = {"low": point.low, "high": point.high}
    return drawn | ({"style": "color: var(--bad)"} if point.is_alarming else {})
