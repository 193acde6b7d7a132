"""`freshrank.fit`, and the model that it returns."""

import copy
import html
import json
import logging
import os
import re
import subprocess
import sys
from pathlib import Path

import nbformat
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from nbclient import NotebookClient
from sklearn.metrics import roc_auc_score

import freshrank
from freshrank.errors import InputError
from freshrank_jobs.notebook.model import shapley_parts

ROOT = Path(__file__).parents[2]
ODD_NAME = "<b>$price$</b>"
STEPS = ["Reading", "Training", "Evaluating", "Done"]
SMALL = {"model": {"embedding_dim": 4, "hidden": [8]}, "train": {"epochs": 1}}
PLAIN = {"labels": {"click": "clicked"}, "features": {"categorical": ["user", "item"]}, **SMALL}


def impressions(count=6000, days=3, seed=0):
    """Even items are clicked more, and cheap ones bought more. Nothing else matters."""
    rng = np.random.default_rng(seed)
    item, price = rng.integers(0, 30, count), rng.exponential(10, count)
    return pd.DataFrame(
        {
            "at": pd.date_range("2025-03-01", periods=count, freq=pd.Timedelta(days=days) / count, tz="Asia/Tokyo"),
            "user": pd.Series(rng.integers(0, 50, count) + 2**60, dtype="Int64").mask(rng.random(count) < 0.05),
            "item": item,
            "device": pd.Categorical(rng.choice(["ios", "web", None], count)),
            "tags": [list(rng.choice(["a", "b", "c"], size)) for size in rng.integers(0, 3, count)],
            ODD_NAME: price,
            "clicked": rng.random(count) < np.where(item % 2, 0.1, 0.6),
            "orders": (rng.random(count) < np.where(price < 5, 0.5, 0.05)).astype(np.uint8),
        }
    ).set_axis([f"row {count - at}" for at in range(count)])


@pytest.fixture(scope="module")
def rows():
    return impressions()


@pytest.fixture(scope="module")
def model(rows, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")
    pd.DataFrame({"item": range(30), "brand": [f"b{at % 4}" for at in range(30)]}).to_csv(folder / "items.csv")
    spec = {
        "logs": {"time": "at", "timezone": "Asia/Tokyo", "joins": [{"path": "items.csv", "key": "item"}]},
        "labels": {"click": "clicked", "buy": "orders > 0"},
        "group": "user",
        "features": {
            "categorical": pd.Index(["user", "item", "device", "brand"]),
            "numeric": [ODD_NAME],
            "multi": {"tags": {}},
            "time": ["hour"],
            "counters": {"item_stats": {"by": "item"}},
            "sequences": {"recent": {"by": "user", "of": "item", "length": 5}},
        },
        "serving": {"sent": ["item_stats"]},
        "model": SMALL["model"],
        "train": {"epochs": 3, "history": "1d", "learning_rate": 0.01},
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        return freshrank.fit(rows.assign(unused=[object(), 1] * (len(rows) // 2)), spec)


def test_each_label_is_learnt_and_measured(model):
    later = impressions(2000, seed=1)
    scores = model.score(later)
    for label, truth in {"click": later["clicked"], "buy": later["orders"]}.items():
        assert roc_auc_score(truth, scores[label]) > 0.72
        assert model.metrics[label]["auc"] == pytest.approx(roc_auc_score(truth, scores[label]), abs=0.05)


def test_a_pandas_frame_keeps_its_index_and_its_order(model, rows):
    scores, mixed = model.score(rows), rows.sample(300, replace=True, random_state=0)
    assert list(scores) == ["click", "buy"]
    pd.testing.assert_frame_equal(model.score(mixed), scores.loc[mixed.index], atol=1e-6)


@pytest.mark.parametrize("convert", [pl.from_pandas, pa.Table.from_pandas], ids=["Polars", "Arrow"])
def test_another_kind_of_frame_gets_the_same_scores_in_its_own_kind(model, rows, convert):
    frame = convert(rows[:200])
    scores = model.score(frame)
    assert type(scores) is type(frame)
    np.testing.assert_allclose(scores["click"], model.score(rows[:200])["click"], atol=1e-6)
    assert type(model.why(frame[:1])) is type(frame)


def test_an_id_is_the_same_in_any_type_and_the_time_may_be_the_index(model, rows):
    retyped = rows[:200].astype({"item": object, "device": object}).set_index("at")
    retyped.loc[retyped.index[::2], "item"] = retyped["item"][::2].astype(str)
    np.testing.assert_allclose(model.score(retyped), model.score(rows[:200]), atol=1e-6)


def test_no_rows_give_no_scores(model, rows):
    assert model.score(rows[:0]).shape == (0, 2)


def test_the_parts_add_up_to_each_score_from_one_base(model, rows):
    explained = [model.why(rows[at : at + 1]) for at in range(3)]
    for at, parts in enumerate(explained):
        np.testing.assert_allclose(parts[["click", "buy"]].sum(), model.score(rows[at : at + 1]).iloc[0], atol=1e-12)
        assert parts["feature"][0] == "(base)"
        assert parts["click"][0] == explained[0]["click"][0]
        assert parts["click"][0] == pytest.approx(rows["clicked"].mean(), abs=0.06)


def test_the_largest_part_is_that_of_the_feature_that_decides(model, rows):
    row = rows.iloc[0].to_dict() | {"item": 4, "brand": None, ODD_NAME: 1.5}
    parts = model.why(row).set_index("feature").drop("(base)")
    assert parts.index[0] == "item"
    assert parts["buy"].idxmax() == ODD_NAME
    assert parts.loc["item", "value"] == "4"
    assert parts.loc["item", "includes"] == "item_stats, recent"
    assert parts.loc["request_time", "includes"] == "time.hour"


def test_the_parts_of_a_known_formula_are_its_shapley_values():
    def formula(request):
        a, b, c = (request[name].to_numpy() for name in "abc")
        return {"y": 2 * a + b * c}

    row, usual = pa.table({"a": [1.0], "b": [2.0], "c": [3.0], "d": [9.0]}), pa.table(dict.fromkeys("abcd", [0.0] * 3))
    base, parts = shapley_parts(formula, row, usual, ["y"])
    assert base.tolist() == [0]
    assert parts[:, 0].tolist() == [2, 3, 3, 0]


def test_a_model_shows_its_metrics_and_keeps_names_as_text(model):
    auc = f"{model.metrics['buy']['auc']:.4f}"
    assert auc in repr(model)
    assert "It passes the gate." in repr(model)
    assert auc in model._repr_html_()
    assert html.escape(ODD_NAME) in model._repr_html_()
    assert ODD_NAME not in model._repr_html_()


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda model, rows: model.score(rows.drop(columns="device")), "no column 'device' in the data frame"),
        (lambda model, rows: model.score(rows[:3].assign(**{ODD_NAME: [1, 2, "x"]})), "position 2 .* not a number"),
        (lambda model, rows: model.score(rows.to_dict()), "must be a data frame"),
        (lambda model, rows: model.score(pl.from_pandas(rows).lazy()), r"collect\(\)"),
        (lambda model, rows: model.score(rows[["item", "item"]]), "two columns called 'item'"),
        (lambda model, rows: model.why(rows[:2]), "one row, and was given 2"),
    ],
)
def test_wrong_rows_are_explained(model, rows, use, message):
    with pytest.raises(InputError, match=message):
        use(model, rows)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lables": {}}, "^The spec: unknown key 'lables'. Did you mean 'labels'"),
        ({"labels": {"click": "clickd"}}, "no column 'clickd' in the data frame. Did you mean 'clicked'"),
        ({"logs": {"time": "when"}}, "no column 'when' in the data frame"),
        ({"logs": {"time": "device"}}, "'device' of the data frame holds no times"),
        ({"logs": {"joins": [{"path": pa.table({}), "key": "item"}]}}, "holds a Table"),
        ({"logs": "logs.csv"}, "a dict with the same keys"),
    ],
)
def test_a_wrong_spec_is_explained(rows, change, message):
    with pytest.raises(InputError, match=message):
        freshrank.fit(rows, PLAIN | change)


def test_rows_that_cannot_be_learnt_are_explained(rows):
    with pytest.raises(InputError, match="has no rows"):
        freshrank.fit(rows[:0], PLAIN)
    with pytest.raises(InputError, match="Too few rows"):
        freshrank.fit(rows[:500], PLAIN)
    with pytest.raises(InputError, match="rows of 2090-01-01, in the future"):
        freshrank.fit(rows.assign(at="2090-01-01"), PLAIN | {"logs": {"time": "at"}})


def test_intervals_and_truth_values_are_ids_and_a_label_may_be_called_value(rows):
    rows = rows.assign(band=pd.cut(rows["item"], 3), is_even=rows["item"] % 2 == 0, nothing=[{}] * len(rows))
    rows["is_low"] = (rows["item"] < 9).astype(int)
    spec = {"labels": {"value": "clicked"}, "features": {"categorical": ["band", "is_even", "is_low"]}}
    model = freshrank.fit(rows, PLAIN | spec)
    scores = model.score(rows)["value"]
    assert scores.round(4).nunique() == len(rows.groupby(["band", "is_even", "is_low"], observed=True))
    assert list(model.why(rows[:1])) == ["feature", "_value", "includes", "value"]
    wide = pl.DataFrame({"band": ["?"], "is_even": [True], "is_low": [1], "big": pl.Series([2**100], dtype=pl.Int128)})
    assert len(model.score(wide)) == 1
    with pytest.raises(InputError, match="learnt 'is_even' as true and false"):
        model.score(rows.astype({"is_even": int}))
    with pytest.raises(InputError, match="learnt 'is_low' as 1 and 0"):
        model.score(rows.astype({"is_low": bool}))
    with pytest.raises(InputError, match="has no columns"):
        model.score(pd.DataFrame())
    with pytest.raises(TypeError, match="cannot be pickled"):
        copy.deepcopy(model)


def test_every_day_is_read_and_every_row_accounted_for(capsys):
    rows = impressions(4000, days=10)
    rows.loc[rows.index[:3], "at"] = pd.NaT
    spec = PLAIN | {"logs": {"path": "none/{day}/{hour}", "time": "at"}, "train": {"epochs": 1, "history": "1d"}}
    model = freshrank.fit(pa.Table.from_pandas(rows.assign(at=rows["at"].dt.floor("D") + pd.Timedelta("9h"))), spec)
    progress = capsys.readouterr().err
    assert "Left out 3 rows" in progress
    duplicates = sum(int(line.split()[2].replace(",", "")) for line in progress.splitlines() if "duplicates" in line)
    assert f"Training on {3997 - duplicates - model.metrics['click']['rows']:,} rows" in progress
    assert not logging.getLogger("freshrank").handlers


def test_requests_are_expanded_into_their_items():
    rng = np.random.default_rng(0)
    shown = [rng.choice(30, 4, replace=False).tolist() for _ in range(1500)]
    clicks = [[item for item in items if rng.random() < (0.1 if item % 2 else 0.6)] for items in shown]
    requests = pl.DataFrame({"user": rng.integers(0, 50, 1500), "shown": shown, "clicks": clicks})
    model = freshrank.fit(requests, PLAIN | {"logs": {"expand": {"shown": "shown", "clicked": "clicks"}}})
    scores = model.score(pd.DataFrame({"user": [1, 2], "shown": [[3, 4], [6]]}, index=["a", "b"]))
    assert scores.index.tolist() == ["a", "a", "b"]
    assert scores["item"].tolist() == ["3", "4", "6"]
    assert scores["position"].tolist() == [1, 2, 1]
    assert scores["click"].iloc[0] < scores["click"].iloc[1]
    assert model.why({"user": 1, "item": 4})["click"].sum() == pytest.approx(scores["click"].iloc[1], abs=1e-6)
    with pytest.raises(InputError, match="this request has 4 items"):
        model.why(requests[:1])


@pytest.mark.usefixtures("spark")
def test_a_query_and_sql_that_needs_spark(capsys):
    rows = impressions(4000, days=2)
    logs = {"path": "none/{day}", "time": "at", "timezone": "Asia/Tokyo", "derive": {"parity": "pmod(item, 2)"}}
    logs["sql"] = "select at, user, item, clicked from logs where item < 20"
    model = freshrank.fit(rows, PLAIN | {"logs": logs, "features": {"categorical": ["user", "parity"]}})
    assert f"Training on {(rows['item'] < 20).sum() - model.metrics['click']['rows']:,} rows" in capsys.readouterr().err
    assert roc_auc_score(rows["clicked"], model.score(rows[["user", "item"]])["click"]) > 0.7


WATCHED = """
import json, logging, os, random, signal, sys, warnings
import freshrank
is_light = not {"numpy", "pyarrow", "pydantic", "freshrank_jobs"} & sys.modules.keys()
import numpy as np, pandas as pd

def state():
    generators = random.getstate(), np.random.get_state()[1].tolist()
    return dict(os.environ), generators, logging.root.handlers[:], signal.getsignal(2), warnings.filters[:], os.getcwd()

import freshrank_jobs.extract.engine, ruamel.yaml
freshrank_jobs.extract.engine.DRIVER_BYTES = 1  # Any frame is now a large one.
rows, before = pd.read_parquet(sys.argv[1]), state()
print("before", end=" ")
model = freshrank.fit(rows, json.loads(sys.argv[2]))
model.score(rows)
model.why(rows[:1])
changed = [at for at, (old, new) in enumerate(zip(before, state())) if old != new]
services = sorted({"pyspark", "airflow", "mlflow"} & sys.modules.keys())
print(is_light, changed, services, [name for name in os.listdir() if "freshrank" in name])
"""


@pytest.mark.slow
def test_fit_shows_only_its_progress_starts_no_service_and_leaves_nothing_behind(rows, tmp_path):
    rows.to_parquet(tmp_path / "rows.parquet")
    (empty := tmp_path / "empty").mkdir()
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("TF_", "FRESHRANK_"))}
    variables |= {"TMPDIR": str(empty), "FRESHRANK_HOME": str(empty / "home"), "FRESHRANK_TRAIN_WORKERS": "2"}
    command = [sys.executable, "-c", WATCHED, tmp_path / "rows.parquet", json.dumps(PLAIN)]
    done = subprocess.run(command, env=variables, cwd=empty, capture_output=True, text=True)
    assert done.stdout == "before True [] [] []\n", done.stderr
    assert not list(empty.iterdir())
    starts = [line.split()[0] for line in done.stderr.splitlines()]
    assert starts == STEPS, done.stderr


def test_the_light_install_says_what_it_lacks(monkeypatch):
    monkeypatch.setitem(sys.modules, "freshrank_jobs", None)
    with pytest.raises(ImportError, match="install the distribution freshrank"):
        freshrank.load("feed.yaml")


@pytest.mark.slow
def test_the_example_notebook_runs(tmp_path, monkeypatch):
    monkeypatch.delenv("TF_CPP_MIN_LOG_LEVEL")
    monkeypatch.delenv("PYTEST_CURRENT_TEST")  # With it, the kernel would not show what native code prints.
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    notebook = nbformat.read(ROOT / "examples/first_model.ipynb", 4)
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    _, trained, _, explained = (cell.outputs for cell in notebook.cells if cell.cell_type == "code")
    progress = "".join(output.text for output in trained if output.output_type == "stream")
    assert re.findall("^(Reading|Training|Evaluating|Done)", progress, re.M) == STEPS
    assert not re.search("(?i)tensorflow|absl|cuda|warning", progress)
    assert "It passes the gate." in trained[-1].data["text/html"]
    score, total = (word.rstrip(".,") for word in explained[0].text.split() if word.startswith("0."))
    assert score == total
