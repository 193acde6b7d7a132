"""Makes a run's report: one HTML page with no script and nothing to fetch, since MLflow sandboxes it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from freshrank.data_checks import DataReport
from freshrank.evaluation.gate import Verdict
from freshrank.evaluation.live_quality import LiveQuality
from freshrank.evaluation.results import CANDIDATE, Evaluation
from freshrank.labels.metrics import METRICS, WITHIN_REQUESTS, Bin
from freshrank.lifecycle.versions import LOST
from freshrank.logs.input_files import extraction_settings
from freshrank.operations.plots import LIGHT, Curve, quality_plots, square_plot
from freshrank.periods import shifted
from freshrank.state.datasets import DataReports
from freshrank.state.journal import history, recent_quality, work_done
from freshrank.state.runs import PROFILE, Outcome, Registration
from freshrank.storage.files import scratch
from freshrank_jobs.context import Context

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
        template = templates(__package__).get_template("report.html")
        plots = {"plots": self._plots(), "quality_plots": quality_plots(self.quality)}
        return template.render(vars(self) | plots, metrics=shown, model_name=self._model_name)

    def _plots(self) -> list[Markup]:
        if not self.evaluation:
            return []
        bins = {self._model_name(model): counts for model, counts in self.evaluation.bins.items()}
        roc = {model: _roc(counts) for model, counts in bins.items()}
        reliability = {model: _reliability(counts) for model, counts in bins.items()}
        highest = max((max(point) for points in reliability.values() for point in points), default=0) or 1
        step = 10 ** math.floor(math.log10(highest))
        return [
            square_plot("ROC", ("false positive rate", "true positive rate"), 1, roc),
            square_plot("Calibration", ("mean score", "observed rate"), math.ceil(highest / step) * step, reliability),
        ]

    def _model_name(self, model: str) -> str:
        baselines = self.evaluation.baselines.items() if self.evaluation else ()
        names = {str(role): f"version {baseline.version} ({role.replace('_', ' ')})" for role, baseline in baselines}
        return names.get(model, model)


def templates(package: str) -> Environment:
    environment = Environment(
        loader=PackageLoader(package, ""), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters["figure"] = lambda value, form=".4f": format(value, form) if math.isfinite(value) else "n/a"
    environment.globals["plot_style"] = LIGHT
    return environment


def _roc(bins: Sequence[Bin]) -> Curve:
    false = list(accumulate((entry.negative for entry in reversed(bins)), initial=0.0))
    true = list(accumulate((entry.positive for entry in reversed(bins)), initial=0.0))
    return [(x / false[-1], y / true[-1]) for x, y in zip(false, true, strict=True)] if false[-1] and true[-1] else []


def _reliability(bins: Sequence[Bin]) -> Curve:
    def point(group: Sequence[Bin]) -> tuple[float, float]:
        rows = sum(entry.positive + entry.negative for entry in group)
        return sum(entry.predicted for entry in group) / rows, sum(entry.positive for entry in group) / rows

    points = (point(bins[at : at + BINS_A_POINT]) for at in range(0, len(bins), BINS_A_POINT))
    return [(x, y) for x, y in points if math.isfinite(x)]


def publish_run(context: Context, failure: str) -> None:
    run = context.run()
    plan, version, verdict = run.brief_plan, run.require(Registration).version, run.require(Verdict)
    stages, outcome = work_done(run.workspace, plan.day, run.name), run.get(Outcome)
    if outcome:
        ending, reason = f"was {outcome.outcome}", outcome.reason
    elif failure:
        ending, reason = "was not released", failure
    else:
        ending, reason = "passed the gate" if verdict.passed else "was refused", verdict.reason
    revision = next((part.revision for part in plan.holdout if part.day == plan.day), None)
    page = Page(
        title=f"{plan.spec.name}, {plan.day}",
        headline=f"Version {version} {ending}.",
        reason=f"{reason} {plan.start}",
        good=outcome.outcome not in LOST if outcome else verdict.passed and not failure,
        data=DataReports(run.workspace, extraction_settings(plan.spec)).of(plan.day, revision),
        seconds={stage: attempt.seconds or 0 for stage, attempt in sorted(stages.items(), key=lambda e: e[1].started)},
        evaluation=run.require(Evaluation),
        verdict=verdict,
        notes=plan.notes,
        duplicates=plan.rows_duplicated,
        quality=recent_quality(run.workspace, before=shifted(plan.day, 1)),
    )
    costs = {f"seconds.{stage}": seconds for stage, seconds in page.seconds.items()}
    costs |= {f"peak_mb.{stage}": round(done.peak_bytes / 1e6) for stage, done in stages.items() if done.peak_bytes}
    with scratch() as folder:
        run.checkpoint.copy_to(folder, PROFILE)
        context.registry().add_to_run(version, costs, page.html(), folder / PROFILE)


def publish_refusal(context: Context, reason: str) -> None:
    """Report on a day that was stopped before training."""
    dataset, day = context.dataset(), context.day
    page = Page(
        title=f"{context.spec.name}, {day}",
        headline="The day was refused, and nothing was trained.",
        reason=reason,
        good=False,
        data=DataReports(context.workspace, dataset.settings).of(day, dataset.revisions[day]),
        seconds=history(context.workspace, day)[-1].seconds,
    )
    tags = {"day": day, "run": f"{day}-{dataset.revisions[day]}", "outcome": "refused", "reason": reason}
    context.registry().log_stopped_run(tags, page.html())
