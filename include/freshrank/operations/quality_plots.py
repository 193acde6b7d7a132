"""Draws a model's quality as SVG with no script, for a run's report and for Airflow's Models page."""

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

# The page that shows a plot includes this, and sets the three colours.
STYLE = Markup("""
.plots { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(100%, 320px), 1fr)); gap: 1em 1.5em }
.plots figure { margin: 0 } .plots figcaption { font-weight: 600 } .plots svg { width: 100%; margin: 0; font-size: 12px }
.plots .background, .plots .tooltip, .plots .axis.x .guides path { display: none }
.plots text { fill: currentColor; opacity: .8 } .plots .axis.y text { text-anchor: end } .plots .axis.x text, .plots .title { text-anchor: middle }
.plots .axis path { fill: none; stroke: currentColor; opacity: .15 }
.plots .color-0 { color: var(--first) } .plots .color-1 { color: var(--second) } .plots .series rect { fill: none }
.plots .series path { fill: none; stroke: currentColor; stroke-width: 1.5 } .plots .dot { fill: currentColor }
.plots .color-2 path { stroke-dasharray: 3; stroke-width: 1; opacity: .4 }
.plots .ci polyline { fill: none; stroke: currentColor; stroke-width: 1; opacity: .45 }
""")  # noqa: E501
MOST_LABELS = 4
Curve = list[tuple[float, float]]


@dataclass(frozen=True)
class Point:
    value: float
    low: float = math.nan
    high: float = math.nan
    is_alarming: bool = False


def offline_plots(evaluations: Mapping[Period, Evaluation], refused: Sequence[Period]) -> list[Markup]:
    own, theirs, gains = {}, {}, {}
    for day, evaluation in evaluations.items():
        own[day] = Point(auc := evaluation.main[CANDIDATE].auc, is_alarming=day in refused)
        if live := evaluation.main.get(BASELINE):
            gain, margin = auc - live.auc, ERRORS * live.gap_error
            theirs[day], gains[day] = Point(live.auc), Point(gain, gain - margin, gain + margin, day in refused)
    return [
        *_plot("Gain in AUC over the live model", "+.3f", {"gain": gains}, shown=[0]),
        *_plot("AUC on each day's holdout", ".3f", {"the day's model": own, "the live model": theirs}),
    ]


def quality_plots(days: Sequence[LiveQuality]) -> list[Markup]:
    aucs, skews, gains = {}, {}, {}
    for day in days:
        if day.scores:
            margin = ERRORS * day.scores.auc_error
            aucs[day.day] = Point(day.auc, day.auc - margin, day.auc + margin, bool(day.fall))
        skews[day.day] = Point(day.skew_share, is_alarming=bool(day.skew))
        if readout := day.readout:
            gains[day.day] = Point(readout.gain, readout.low, readout.high, readout.call == "worse")
    return [
        *_plot("AUC of the live model on each new day", ".3f", {"AUC": aucs}),
        *_plot("Logged scores that differ from recomputed ones", ".1%", {"share": skews}, shown=[0, 0.04]),
        *_plot("The challenger's gain in click rate so far", "+.1%", {"gain": gains}, shown=[0]),
    ]


def square_plot(title: str, axes: tuple[str, str], top: float, curves: Mapping[str, Curve]) -> Markup:
    """Draw up to two curves and the diagonal, on axes that both go from 0 to `top`."""
    chart = pygal.XY(_canvas(), height=300, range=(0, top), xrange=(0, top), x_title=axes[0], y_title=axes[1])
    chart.config(show_dots=False, min_scale=3, max_scale=6, value_formatter="{:.3g}".format)
    for curve in [*curves.values(), [], []][:2]:  # The diagonal's style is that of the third.
        chart.add("", curve)
    chart.add("", [(0, 0), (top, top)])
    return _figure(title, chart, list(curves))


def _plot(
    title: str, form: str, series: Mapping[str, Mapping[Period, Point]], shown: Sequence[float] = ()
) -> list[Markup]:
    """Return the figure, or nothing if it has no point. Its axis reaches the values in `shown`."""
    series = {name: {day: p for day, p in own.items() if math.isfinite(p.value)} for name, own in series.items()}
    if not (days := sorted({day for own in series.values() for day in own})):
        return []
    reached = (each for own in series.values() for p in own.values() for each in (p.value, p.low, p.high))
    values = [*shown, *filter(math.isfinite, reached)]
    room = max((max(values) - min(values)) / 20, 0.003)
    chart = pygal.Line(_canvas(), height=190)
    chart.config(range=(min(values) - room, max(values) + room), min_scale=3, max_scale=6, truncate_label=-1)
    chart.config(value_formatter=lambda value: format(value, form), show_minor_x_labels=False, allow_interruptions=True)
    chart.x_labels = labels = [day[5:] for day in days]
    chart.x_labels_major = labels[:: -math.ceil(len(labels) / MOST_LABELS)]
    for name, own in series.items():
        points = [_drawn(own[day], f"{day}, {name}: {own[day].value:{form}}") if day in own else None for day in days]
        chart.add(name, points, dots_size=3 if len(days) <= 30 else 2)
    return [_figure(title, chart, list(series) if len(series) > 1 else [])]


def _canvas() -> Any:
    bare = {"css": [], "js": [], "disable_xml_declaration": True, "show_legend": False}
    return pygal.Config(width=380, margin=6, margin_right=24, **bare)


def _figure(title: str, chart: Any, names: Sequence[str]) -> Markup:
    chart.add_xml_filter(_without_script)
    svg = Markup(chart.render(is_unicode=True))
    key = Markup(" ").join(Markup('<span class="color-{}">● {}</span>').format(*each) for each in enumerate(names))
    figure = Markup('<figure><figcaption>{0}</figcaption><div role="img" aria-label="{0}">{1}</div>{2}</figure>')
    return figure.format(title, svg, key)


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
