"""What daily retraining is worth: `freshrank replay` beside other ways to a model."""

import sys
import time
from pathlib import Path

import numpy as np
from sklearn.feature_extraction import DictVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from freshrank.periods import day_number, periods_between
from freshrank.settings import Settings, shipped
from freshrank.spec import Holdout, Model, Spec, Train
from freshrank.spec.features import Counter
from freshrank.spec.loading import load_spec
from freshrank_jobs.experiments.backtest import Backtest, backtest
from freshrank_jobs.simulate import Workload
from freshrank_jobs.simulate.write import simulate

FEED_ROWS_A_DAY = 20_000


def _replay(settings: Settings, spec: Spec, days: list[str], full_retrain: bool = False) -> Backtest:
    return backtest(settings, spec, days, full_retrain, lambda line: print(line, file=sys.stderr))


def simulated_feed(settings: Settings, last_day: str = "2026-01-15", rows: int = FEED_ROWS_A_DAY) -> dict[str, float]:
    """Pooled next-day AUC over some days with drift."""
    days = periods_between("2026-01-01", last_day, hourly=False)
    spec = load_spec(simulate(settings.home / "feed", Workload.FEED, "feed", days, rows, seed=1))
    warm = _replay(settings, spec, days[1:])
    from_nothing = _replay(settings, spec, days[1:], full_retrain=True)
    return {"warm": warm.pooled_auc, "frozen": warm.pooled_frozen_auc, "from_nothing": from_nothing.pooled_auc}


def movietweetings(settings: Settings, counters: bool = False, last_day: str = "2013-08-31") -> dict[str, float]:
    """Pooled next-day AUC over August 2013, with default training settings and a holdout of 1,000 rows."""
    spec = load_spec(shipped("include/pipelines") / "movietweetings.yaml")
    spec = spec.model_copy(update={"holdout": Holdout(min_rows=1000), "train": Train(), "model": Model()})
    if counters:
        by = {f"by_{key}": Counter(by=[key], windows=["30d", "365d"]) for key in ("user_id", "movie_id")}
        spec = spec.model_copy(update={"features": spec.features.model_copy(update={"counters": by})})
    started = time.perf_counter()
    result = _replay(settings, spec, periods_between("2013-08-01", last_day, hourly=False))
    seconds = time.perf_counter() - started
    return {
        "warm": result.pooled_auc,
        "frozen": result.pooled_frozen_auc,
        "regression": _regression(spec, result),
        "seconds": round(seconds),
    }


def _regression(spec: Spec, result: Backtest) -> float:
    """One-hot logistic regression, refitted each day on as many of the oldest ratings as our model has learnt."""

    def table(path: str) -> list[list[str]]:
        return [line.split("::") for line in Path(path).read_text(encoding="utf-8").splitlines()]

    genres = {movie: names.split("|") for movie, _, names in table(spec.logs.joins[0].path)}
    ratings = sorted(table(spec.logs.path), key=lambda row: int(row[3]))
    inputs = DictVectorizer().fit_transform({"user": u, "movie": m, "genre": genres[m]} for u, m, _, _ in ratings)
    inputs.indices, inputs.indptr = inputs.indices.astype(np.int32), inputs.indptr.astype(np.int32)
    liked = np.array([int(row[2]) >= 8 for row in ratings])
    days = np.array([int(row[3]) // 86_400 for row in ratings])
    labels, scores = [], []
    for day in result.days:
        model = LogisticRegression(solver="liblinear", C=1).fit(inputs[: day.model_rows], liked[: day.model_rows])
        rows = np.flatnonzero(days == day_number(day.day))
        labels.append(liked[rows])
        scores.append(model.predict_proba(inputs[rows])[:, 1])
    return float(roc_auc_score(np.concatenate(labels), np.concatenate(scores)))
