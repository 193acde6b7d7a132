"""Renders the report as one HTML page with no script and nothing to fetch, since MLflow sandboxes it."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from freshrank.data_checks.report import DataReport
from freshrank.evaluation.gate import Verdict
from freshrank.evaluation.live_quality import LiveQuality
from freshrank.evaluation.metrics import METRICS, WITHIN_REQUESTS, Bin
from freshrank.evaluation.results import CANDIDATE, Evaluation
from freshrank.operations.quality_plots import STYLE, Curve, quality_plots, square_plot

BINS_A_POINT = 5


@dataclass(frozen=True)
class Page:
    title: str
    headline: str
    reason: str
    good: bool
    data: DataReport | None
    seconds: dict[str, float]
    evaluation: Evaluation | None = None
    verdict: Verdict | None = None
    notes: Sequence[str] = ()  # on the rows, such as joins that miss
    duplicates: int = 0
    quality: Sequence[LiveQuality] = ()  # up to the run's own day

    def html(self) -> str:
        # Without requests there is nothing to take some metrics within.
        measured = self.evaluation.main[CANDIDATE].gap_errors if self.evaluation else {}
        lacking = set(WITHIN_REQUESTS) - measured.keys()
        shown = {name: metric for name, metric in METRICS.items() if metric.heading and name not in lacking}
        template = templates(__package__).get_template("page.html")
        plots = {"plots": self._plots(), "quality_plots": quality_plots(self.quality), "plot_style": STYLE}
        return template.render(vars(self) | plots, metrics=shown, model_name=self._model_name)

    def _plots(self) -> list[Markup]:
        if not self.evaluation:
            return []
        bins = {self._model_name(model): own for model, own in self.evaluation.bins.items()}
        roc = {model: _roc(own) for model, own in bins.items()}
        reliability = {model: _reliability(own) for model, own in bins.items()}
        highest = max((max(point) for points in reliability.values() for point in points), default=0) or 1
        step = 10 ** math.floor(math.log10(highest))
        return [
            square_plot("ROC", ("false positive rate", "true positive rate"), 1, roc),
            square_plot("Calibration", ("mean score", "observed rate"), math.ceil(highest / step) * step, reliability),
        ]

    def _model_name(self, model: str) -> str:
        baselines = self.evaluation.baselines.items() if self.evaluation else ()
        names = {str(role): f"version {each.version} ({role.replace('_', ' ')})" for role, each in baselines}
        return names.get(model, model)


def templates(package: str) -> Environment:
    found = Environment(loader=PackageLoader(package, ""), autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    found.filters["figure"] = lambda value, form=".4f": format(value, form) if math.isfinite(value) else "n/a"
    return found


def _roc(bins: Sequence[Bin]) -> Curve:
    false, true = (
        list(accumulate((getattr(entry, side) for entry in reversed(bins)), initial=0.0))
        for side in ("negative", "positive")
    )
    return [(x / false[-1], y / true[-1]) for x, y in zip(false, true, strict=True)] if false[-1] and true[-1] else []


def _reliability(bins: Sequence[Bin]) -> Curve:
    def point(some: Iterable[Bin]) -> tuple[float, float]:
        predicted, positive, negative = map(
            sum, zip(*((b.predicted, b.positive, b.negative) for b in some), strict=True)
        )
        return predicted / (positive + negative), positive / (positive + negative)

    points = (point(bins[at : at + BINS_A_POINT]) for at in range(0, len(bins), BINS_A_POINT))
    return [(x, y) for x, y in points if math.isfinite(x)]
