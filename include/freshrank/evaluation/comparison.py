"""Compares variants day by day on the same rows, and gives each one interval for its gain over the first."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from statistics import NormalDist

import numpy as np

from freshrank.evaluation.scoreboard import scoreboard
from freshrank.evaluation.scored import Scored
from freshrank.labels.metrics import METRICS
from freshrank.periods import Period
from freshrank.storage.documents import Value

FALSE_WINNERS = 0.05
# Another seed alone moves a model by about this much, which no number of rows averages out.
LEAST_GAIN = 0.001
# Yields a variant's scores for the main label. Their one segment is the number of each row's day.
Scores = Callable[[], Iterable[Scored]]


class DayGain(Value):
    day: Period
    rows: int
    value: float
    gain: float
    error: float


class Variant(Value):
    name: str
    value: float = math.nan  # the mean of the days' values, weighted by their rows
    gain: float = math.nan  # likewise
    low: float = math.nan
    high: float = math.nan
    days: list[DayGain] = []
    problem: str = ""  # why it was not compared


class Comparison(Value):
    metric: str
    variants: list[Variant]
    winner: str | None

    @property
    def verdict(self) -> str:
        first, *others = self.variants
        heading = METRICS[self.metric].heading
        if all(variant.problem for variant in others):
            return f"No winner: nothing could be compared with {first.name}."
        if self.winner is None and len(others) == 1:
            return f"No winner: {others[0].name} is neither clearly better nor clearly worse than {first.name}."
        if self.winner is None:
            return f"No winner: no variant is clearly better than {first.name}, and not all are clearly worse."
        if self.winner == first.name:
            return f"{first.name} wins: the others that were compared have a clearly lower {heading}."
        (best,) = (variant for variant in others if variant.name == self.winner)
        gain = f"{best.gain:+.4f} ({best.low:+.4f} to {best.high:+.4f})"
        return f"{best.name} wins, with {gain} of {heading} over {first.name}."


def compare(
    variants: Mapping[str, Scores | str], days: Sequence[Period], metric: str, spill_folder: Path | None = None
) -> Comparison:
    """A variant that has no scores is given as the reason. The intervals hold for all variants together."""
    (name, reference), *rest = variants.items()
    assert callable(reference)
    errors = NormalDist().inv_cdf(1 - FALSE_WINNERS / 2 / len(rest))
    first = _against(name, None, reference, days, metric, errors, spill_folder)
    others = [
        _against(name, scores, reference, days, metric, errors, spill_folder)
        if callable(scores)
        else Variant(name=name, problem=scores)
        for name, scores in rest
    ]
    compared = [variant for variant in others if not variant.problem]
    better = [variant for variant in compared if variant.low > 0 and variant.gain >= LEAST_GAIN]
    is_best = compared and all(variant.high < 0 and variant.gain <= -LEAST_GAIN for variant in compared)
    winner = max(better, key=lambda variant: variant.gain).name if better else first.name if is_best else None
    return Comparison(metric=metric, variants=[first, *others], winner=winner)


def _against(
    name: str,
    scores: Scores | None,
    reference: Scores,
    days: Sequence[Period],
    metric: str,
    errors: float,
    spill: Path | None,
) -> Variant:
    """AUCs are taken within each day, because two days' scores come from different models and need not be alike."""
    with scoreboard(spill, [range(len(days))]) as board:
        board.add("reference", reference())
        if scores and not board.add_matched("own", scores(), [0]):
            return Variant(name=name, problem="It keeps under half of the first variant's rows.")
        measured = board.measure(0, 0)
        of_reference, of_variant = measured["reference"], measured["own" if scores else "reference"]
        daily = {
            at: DayGain(
                day=days[at], rows=s.rows, value=s[metric], gain=s[metric] - of_reference[at][metric], error=error
            )
            for at, s in sorted(of_variant.items())
            if math.isfinite(error := s.error_of_gap(metric))
        }
        if not daily:
            return Variant(name=name, problem="No day has enough rows of both classes.")
        rows, values, gains, day_errors = np.array([[d.rows, d.value, d.gain, d.error] for d in daily.values()]).T
        weights = rows / rows.sum()
        sampling = board.error_of_mean_gap("own", metric, dict(zip(daily, weights, strict=True))) if scores else 0
    gain, squares = weights @ gains, weights @ weights
    # What the days differ by beyond their own noise (after DerSimonian and Laird, 1986). Other days would differ too.
    excess = weights @ (gains - gain) ** 2 - (weights * (1 - weights)) @ day_errors**2
    between = max(excess, 0) / (1 - squares) * squares if len(daily) > 1 else 0
    margin = errors * math.sqrt(sampling**2 + between)
    return Variant(
        name=name, value=weights @ values, gain=gain, low=gain - margin, high=gain + margin, days=[*daily.values()]
    )
