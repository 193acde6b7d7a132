"""Untuned freshrank beside untuned logistic regression, LightGBM and CatBoost."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from catboost import CatBoostClassifier
from lightgbm import LGBMClassifier
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from freshrank.settings import Settings
from freshrank.spec import Spec
from freshrank_jobs.experiments.backtest import backtest

DAYS = ["2026-01-01", "2026-01-02"]
FIRST_DAY_SHARE = 0.9


def movietweetings(folder: Path) -> pd.DataFrame:
    names = ["user", "movie", "rating", "at"]
    ratings = pd.read_csv(folder / "movietweetings/ratings.dat", sep="::", engine="python", names=names)
    ratings = ratings.sort_values("at", kind="stable", ignore_index=True)
    return ratings[["user", "movie"]].assign(clicked=ratings["rating"] >= 8)


def aucs(settings: Settings, log: pd.DataFrame) -> dict[str, float]:
    """Replay the log's last tenth as a second day. The others learn the very rows that our model has learnt."""
    cut, (labels, inputs) = int(FIRST_DAY_SHARE * len(log)), (log["clicked"], log.drop(columns="clicked"))
    ids, numbers = (list(inputs.select_dtypes(kind)) for kind in (np.integer, np.floating))
    (folder := settings.home / "logs").mkdir(parents=True)
    for day, rows in zip(DAYS, (log[:cut], log[cut:]), strict=True):
        rows.to_parquet(folder / f"{day}.parquet")
    spec = {"name": "untuned", "logs": {"path": f"{folder}/{{day}}.parquet"}, "labels": {"click": "clicked"}}
    spec |= {"features": {"categorical": ids, "numeric": numbers}}
    (ours,) = backtest(
        settings, Spec.model_validate(spec), DAYS[1:], False, lambda line: print(line, file=sys.stderr)
    ).days

    encoded = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), ids), (make_pipeline(SimpleImputer(), StandardScaler()), numbers)
    )
    peers = {
        "regression": (make_pipeline(encoded, LogisticRegression(solver="liblinear")), inputs),
        "LightGBM": (LGBMClassifier(verbose=-1), inputs.astype(dict.fromkeys(ids, "category"))),
        "CatBoost": (CatBoostClassifier(cat_features=ids, verbose=0, allow_writing_files=False), inputs),
    }
    found = {"freshrank": ours.auc}
    for name, (model, own) in peers.items():
        model.fit(own[: ours.model_rows], labels[: ours.model_rows])
        found[name] = float(roc_auc_score(labels[cut:], np.asarray(model.predict_proba(own[cut:]))[:, 1]))
    return found
