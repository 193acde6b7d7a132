"""What counters and sequences are worth on the simulator's news, by next-day AUC within a request."""

import sys
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import lightgbm
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from freshrank.evaluation.scored import Scored
from freshrank.periods import Period, shifted
from freshrank.records.schema import Schema
from freshrank.settings import Settings
from freshrank.spec import Spec
from freshrank.spec.loading import load_spec
from freshrank_jobs.context import Context
from freshrank_jobs.experiments.backtest import backtest
from freshrank_jobs.simulate import Workload
from freshrank_jobs.simulate.write import simulate
from freshrank_jobs.stages.extract import extract
from freshrank_models.embedding.table import KeyMap
from freshrank_models.inputs.pipeline import input_pipeline
from freshrank_models.inputs.records import Breakdowns
from freshrank_models.layers import Rates

NO_HISTORY: dict[str, Any] = {"counters": {}, "sequences": {}, "refresh": None}


def within_a_request(
    settings: Settings, learnt_days: int = 5, scored_days: int = 3, rows_a_day: int = 40_000
) -> dict[str, float]:
    """The gate's floors are lowered, so that a weak model is measured and not refused."""
    days = [shifted("2026-01-01", at) for at in range(learnt_days + scored_days)]
    file, scored = simulate(settings.home / "news", Workload.NEWS, "news", days, rows_a_day, seed=1), days[learnt_days:]
    content, logs = load_spec(file).model_dump(), file.parent / "logs"
    content["gate"] |= {"min_auc": 0.5, "max_miscalibration": 1}
    _log_histories(logs, file.parent / "articles.parquet")

    def spec(**features: Any) -> Spec:
        return Spec.model_validate(content | {"features": content["features"] | features})

    counted = {"sequences": {}, "counters": {"article_stats": content["features"]["counters"]["article_stats"]}}
    variants = {
        "ids": spec(**NO_HISTORY),
        "counters": spec(sequences={}),
        "ids, uncrossed": spec(**NO_HISTORY, wide_crosses=[]),
        "counters, uncrossed": spec(sequences={}, wide_crosses=[]),
        "all": spec(),
        "all, refreshed daily": spec(refresh=None),
        "a logged sequence": spec(**counted | {"sequences": {"read": {"of": "topic"}}}),
        "the same as a pooled list": spec(**counted, multi={"read": {"max_length": 50, "keep": "last"}}),
    }
    aucs = {name: _replayed(settings, variant, scored) for name, variant in variants.items()}
    rows = pd.concat(pq.read_table(logs / f"dt={day}").to_pandas() for day in scored)
    aucs["the true probabilities"] = grouped_auc(rows["clicked"], rows["p_click"], rows["request_id"])
    aucs["LightGBM"] = _boosted(settings, spec(), scored)
    # The gate would refuse every model of random labels, so LightGBM looks for a leak in their features.
    random = Spec.model_validate(content | {"name": "random", "labels": {"click": "coin"}})
    return aucs | {"LightGBM on random labels": _boosted(settings, random, scored)}


def grouped_auc(labels: Any, scores: Any, groups: Any) -> float:
    """The mean AUC of the groups that have both outcomes."""
    rows = pd.DataFrame({"label": np.asarray(labels, int), "score": np.asarray(scores), "group": np.asarray(groups)})
    rows["rank"] = rows.groupby("group")["score"].rank() * rows["label"]
    own = rows.groupby("group").agg(positives=("label", "sum"), rows=("label", "size"), ranks=("rank", "sum"))
    own = own[(own["positives"] > 0) & (own["positives"] < own["rows"])]
    pairs = own["positives"] * (own["rows"] - own["positives"])
    return float(((own["ranks"] - own["positives"] * (own["positives"] + 1) / 2) / pairs).mean())


def _replayed(settings: Settings, spec: Spec, scored_days: list[Period]) -> float:
    days: list[Scored] = []
    backtest(settings, spec, scored_days, False, partial(print, file=sys.stderr), lambda _, rows: days.append(rows))
    scored = Scored.joined(days)
    return grouped_auc(scored.labels[:, 0], scored.scores[:, 0], scored.groups)


def _boosted(settings: Settings, spec: Spec, scored_days: list[Period]) -> float:
    """Refit LightGBM each day on all earlier rows, with the records' numbers and their smoothed rates."""
    context = Context(settings, spec, scored_days[-1], is_backtest=True)
    dataset, records = Context(settings, spec, scored_days[-1], extract(context)).dataset(), context.workspace.records
    schema = Schema.of(spec.with_found_crosses(dataset.found_crosses))
    rates, days = Rates(schema), list[tuple[Any, Any, Any]]()
    for day, revision in dataset.revisions.items():
        slices = context.workspace.manifest(day, revision).slices
        batches = list(
            input_pipeline(schema, breakdowns=Breakdowns()).batches(
                records, slices, KeyMap(schema.fields, np.empty(0, np.int64))
            )
        )
        numbers = np.concatenate([batch.inputs.numbers for batch in batches])
        labels, groups = (
            np.concatenate([getattr(batch, name)[:, 0] for batch in batches]) for name in ("labels", "breakdowns")
        )
        if not days:
            rates.overall.assign([labels.mean()])
        days.append((np.hstack([numbers, rates(numbers)]), labels, groups))
    scored = []
    for at in range(len(days) - len(scored_days), len(days)):
        inputs, labels, _ = map(np.concatenate, zip(*days[:at], strict=True))
        model = lightgbm.train(
            {"objective": "binary", "learning_rate": 0.05, "verbose": -1}, lightgbm.Dataset(inputs, labels), 200
        )
        scored.append((days[at][1], model.predict(days[at][0]), days[at][2]))
    return grouped_auc(*map(np.concatenate, zip(*scored, strict=True)))


def _log_histories(logs: Path, articles: Path) -> None:
    """Add `read`, the topics that the user clicked in earlier requests, and `coin`, a label that nothing predicts."""
    topics, read = pq.read_table(articles)["topic"].to_pylist(), defaultdict[int, list[tuple[int, str]]](list)
    for seed, file in enumerate(sorted(logs.rglob("*.parquet"))):
        rows, histories = pq.read_table(file, partitioning=None), []
        for row in rows.select(["request_id", "user_id", "article_id", "clicked"]).to_pylist():
            own = read[row["user_id"]]
            histories.append("|".join(topic for request, topic in own[-60:] if request != row["request_id"]))
            own += [(row["request_id"], topics[row["article_id"]])] * row["clicked"]
        coin = np.random.default_rng(seed).random(len(rows)) < 0.2
        pq.write_table(rows.append_column("read", pa.array(histories)).append_column("coin", pa.array(coin)), file)
