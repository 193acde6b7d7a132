"""Scores each day with the model that would have been live, and with one frozen before the first day."""

import math
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from freshrank.evaluation.scoreboard import auc
from freshrank.periods import Period
from freshrank.settings import Settings
from freshrank.spec import Spec
from freshrank_jobs.experiments.sandbox import Tell, extract_days, sandbox, served_days
from freshrank_jobs.experiments.scores import KeepScores
from freshrank_jobs.training.served_model import as_served
from freshrank_models import scorer as scoring


@dataclass(frozen=True)
class DayResult:
    day: Period
    rows: int
    auc: float
    frozen_auc: float
    model_day: Period
    model_rows: int  # how many rows that model and its ancestors have learnt


@dataclass(frozen=True)
class Backtest:
    """AUCs are on the main label. The pooled ones are over all days' rows at once."""

    days: list[DayResult]
    pooled_auc: float
    pooled_frozen_auc: float

    @property
    def means(self) -> tuple[float, float]:
        """Weigh each day's two AUCs by its rows. Pooling would also rank one day's model against another's."""
        days = [day for day in self.days if math.isfinite(day.auc)]
        rows = sum(day.rows for day in days) or math.nan
        return sum(day.rows * day.auc for day in days) / rows, sum(day.rows * day.frozen_auc for day in days) / rows


def backtest(
    settings: Settings,
    spec: Spec,
    days: Sequence[Period],
    full_retrain: bool,
    tell: Tell,
    keep: KeepScores = lambda *_: None,
) -> Backtest:
    """Replay the days, and give `keep` the scores of each."""
    settings.storage.mkdir(parents=True, exist_ok=True)
    results, pooled, frozen = [], [], None
    with tempfile.TemporaryDirectory(prefix=".replay-", dir=settings.storage) as scratch:
        context = sandbox(settings, spec, days[0], Path(scratch), full_retrain)
        tell("extracting records")
        for served in served_days(context, extract_days(context, days[-1]), days, tell):
            live = as_served(served.live)
            frozen = frozen or live
            ours, theirs = (scoring.score(model, context.workspace.records, served.slices) for model in (live, frozen))
            keep(served.day, ours)
            pooled.append(np.stack([ours.labels[:, 0], ours.scores[:, 0], theirs.scores[:, 0], ours.weights]))
            learnt = sum(part.rows for part in served.learnt)
            results.append(DayResult(served.day, len(ours.labels), *_aucs(pooled[-1]), served.live.plan.day, learnt))
            tell(f"{served.day}  AUC {results[-1].auc:.4f}")
    return Backtest(results, *_aucs(np.concatenate(pooled, 1)))


def _aucs(columns: np.ndarray) -> tuple[float, float]:
    labels, ours, frozen, weights = columns
    return auc(labels, ours, weights), auc(labels, frozen, weights)
