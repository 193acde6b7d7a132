import json
import re
import sqlite3
from contextlib import closing

import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from freshrank.settings import shipped
from freshrank.spec.loading import load_spec

MOVIES = shipped("include/pipelines") / "movietweetings.yaml"
FASHION = shipped("include/pipelines") / "open_bandit.yaml"


def test_movietweetings_is_promoted_served_and_not_promoted_twice(freshrank, public_data, tmp_path):
    # With a connection of the user's own, the task goes through spark-submit, as it does under a scheduler.
    spark = {"AIRFLOW_CONN_FRESHRANK_SPARK": '{"conn_type": "spark", "host": "local[2]"}'}
    assert "2013-08-31: promoted version 1" in freshrank("run", MOVIES, "--day", "2013-08-31", **spark).stdout
    status = freshrank.status(MOVIES)
    (run,) = status["runs"]
    assert (status["live"]["version"], status["live"]["day"]) == (1, "2013-08-31")
    assert run["auc"] >= 0.745

    ratings = [line.split("::") for line in (public_data / "movietweetings/ratings.dat").read_text().splitlines()]
    known = sorted((row for row in ratings if int(row[3]) < 1377993600), key=lambda row: int(row[3]))
    rows = run["rows"]
    assert 5000 <= rows["held_out"] < 6000
    assert (rows["read"], rows["rejected"], rows["trained"] + rows["held_out"]) == (len(known), 0, len(known))

    newest = known[-rows["held_out"] :]
    (tmp_path / "rows.dat").write_text("".join("::".join(row) + "\n" for row in newest))
    served = [
        json.loads(line)["liked"] for line in freshrank("predict", MOVIES, tmp_path / "rows.dat").stdout.splitlines()
    ]
    assert roc_auc_score([int(row[2]) >= 8 for row in newest], served) == pytest.approx(run["auc"], abs=1e-5)

    freshrank("run", MOVIES, "--day", "2013-08-31")
    assert freshrank.status(MOVIES) == status
    with closing(sqlite3.connect(freshrank.home / "airflow/airflow.db")) as database:
        states = database.execute("select state from dag_run where dag_id = 'retrain_movietweetings'").fetchall()
    assert states == [("success",), ("success",)]


def drafted(freshrank, folder, *arguments):
    """The spec, and the day that it says to run."""
    (folder / "feed.yaml").write_text(text := freshrank("init", *arguments).stdout)
    return folder / "feed.yaml", re.search(r"--day \S+", text)[0].replace(" ", "=")


@pytest.mark.quality
def test_movietweetings_is_promoted_from_a_drafted_spec(freshrank, public_data, tmp_path):
    spec, day = drafted(freshrank, tmp_path, public_data / "movietweetings/ratings.dat", "--label", "c2 >= 8")
    assert "promoted version 1" in freshrank("run", spec, day).stdout
    assert freshrank.status(spec)["runs"][0]["auc"] > 0.74


def test_kuairand_goes_live_from_a_draft_that_has_no_outcome_among_its_features(freshrank, public_data, tmp_path):
    spec, day = drafted(freshrank, tmp_path, public_data / "kuairand/impressions.parquet", "--label", "is_click")
    assert load_spec(spec).features.columns == ["user_id", "video_id", "tab", "duration_ms"]
    assert load_spec(spec).group == "user_id"
    assert "promoted version 1" in freshrank("run", spec, day).stdout
    (run,) = freshrank.status(spec)["runs"]
    assert 0.65 < run["auc"] < 0.8
    rows = pd.read_parquet(public_data / "kuairand/impressions.parquet")
    assert run["rows"]["read"] == len(rows)
    assert run["rows"]["duplicates"] == rows.duplicated(["user_id", "video_id", "time_ms"]).sum()


@pytest.mark.quality
def test_open_bandit_is_refused_for_too_few_clicks(freshrank, public_data, tmp_path):
    spec, day = drafted(freshrank, tmp_path, public_data / "open_bandit/all.csv", "--label", "click")
    assert "Labels: click 0.38%" in freshrank("check", FASHION).stdout
    assert "too few positives" in freshrank("run", spec, day, expect=3).stdout
    status = freshrank.status(spec)
    assert (status["live"], [(run["outcome"], run["version"]) for run in status["runs"]]) == (None, [("refused", 1)])
    assert not (freshrank.home / "serving/models/open_bandit").exists()
