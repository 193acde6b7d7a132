import json
import shutil
from dataclasses import replace

import mlflow
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from freshrank.clients.serving import ServingClient
from freshrank.errors import DamagedError, InputError, PermanentError
from freshrank.evaluation.results import Probe
from freshrank.features.kinds import KINDS, Counter
from freshrank.logs.source import list_files
from freshrank.records.schema import Schema
from freshrank_jobs.cli.predict import Prediction
from freshrank_jobs.context import Context
from freshrank_jobs.prediction.rows import Rows
from freshrank_jobs.prediction.saved_model import SavedModel
from freshrank_jobs.spark import local_session
from freshrank_jobs.stages.runner import run_stage
from freshrank_models.inputs.pipeline import input_pipeline
from freshrank_models.training import checkpoint
from tests.builders import DAY, STAGES, make_spec, manifests_of

USERS = [None, 0, -1, 42, 2**53 + 1, 2**53 + 2, 2**63 - 1, -(2**63)]
ITEMS = [
    None,
    "",
    " ",
    "007",
    "7",
    "7.0",
    "1.2345601E7",
    "12345601",
    "1.5e-3",
    "naïve",
    "日本語",
    "🙂",
    'a"b\\c',
    "x\ny",
    "x" * 500,
]


def logs(count, seed, users, items):
    rng = np.random.default_rng(seed)
    item = rng.integers(0, len(items), count)
    return pa.table(
        {
            "n": np.arange(count),
            "user id": pa.array([users[at] for at in rng.integers(0, len(users), count)], pa.int64()),
            "item": [items[at] for at in item],
            "seen": [[items[at] for at in rng.integers(0, len(items), size)] for size in rng.integers(0, 4, count)],
            "price": rng.choice([None, np.nan, np.inf, -7.25, 0.1, 1e30], count).tolist(),
            "taste": [None if at % 5 == 0 else [float(at), -0.5] for at in item],
            "title": [f"{items[at]}: ΟΔΟΣ İstanbul, 東京!" if at % 3 else None for at in item],
            "read": [f"{items[at]};{items[at // 2]};007" for at in item],
            "at": (1_773_100_800 if seed == 0 else 1_577_836_800) + np.arange(count) * 86_400 // count,
            "clicked": rng.random(count) < np.where(item % 2, 0.7, 0.1),
        }
    )


@pytest.mark.usefixtures("spark")
def test_served_scores_equal_the_trainers_on_awkward_raw_rows(services, tmp_path, monkeypatch):
    pq.write_table(logs(6000, 0, USERS, ITEMS), tmp_path / f"{DAY}.parquet")
    pq.write_table(pa.table({"item": ["007", "🙂"], "brand": ["Ä", "B"]}), tmp_path / "items.parquet")
    pq.write_table(logs(1000, 1, [*USERS, 2**53 + 3, 5], [*ITEMS, "unseen", "未知"]), tmp_path / "2020-01-01.parquet")
    spec = make_spec(
        name="parity",
        logs={
            "path": f"{tmp_path}/{{day}}.parquet",
            "joins": [{"path": f"{tmp_path}/items.parquet", "key": "item"}],
            "time": "at",
            "timezone": "Australia/Lord_Howe",
        },
        labels={"click": "clicked", "skip": "NOT clicked"},
        train={"history": "1d"},
        features={
            "categorical": ["user id", "item", "brand"],
            "numeric": ["n", "price"],
            "multi": {"seen": {}},
            "crosses": [["user id", "item"]],
            "vectors": {"taste": 2},
            "text": ["title"],
            "time": ["hour", "weekday"],
            "sequences": {"read": {"of": "item", "separator": ";", "length": 2}},
        },
    )
    # A new kind of feature fails this test until it is added above. test_ranking.py has the counters.
    assert {type(feature) for feature in Schema.of(spec).all} | {Counter} >= set(KINDS.values())
    context = Context(services, spec, DAY)
    for stage in STAGES:
        context = replace(context, source=run_stage(stage, context))

    workspace, ranker = context.workspace, checkpoint.load(context.run().checkpoint.folder)
    window = run_stage("extract", Context(services, spec, "2020-01-01"))
    (fresh,) = manifests_of(workspace, window)
    (batch,) = input_pipeline(ranker.schema).batches(workspace.records, fresh.slices, ranker.key_map, 1000)
    expected = ranker.scores(batch.inputs).numpy()[np.argsort(batch.inputs.numbers[:, 0])]

    for folder in (context.run().checkpoint.folder, context.run().export.folder, workspace.root / "records"):
        shutil.rmtree(folder)
    lines = [json.loads(line) for line in Prediction(services, spec, tmp_path / "2020-01-01.parquet").lines()]
    served = np.array([[line["click"], line["skip"]] for line in lines])
    print(f"largest difference: {np.abs(served - expected).max():.1e}")
    np.testing.assert_allclose(served, expected, atol=1e-5, rtol=0)
    assert expected.std() > 0.1

    (folder := tmp_path / "folder").mkdir()
    for half, rows in enumerate(pq.read_table(tmp_path / "2020-01-01.parquet").to_batches(500)):
        (folder / f"half={half}").mkdir()
        pq.write_table(pa.table(rows), folder / f"half={half}/rows.parquet")
    for place, driver_bytes in {"here": 1 << 30, "in Spark": 0}.items():
        monkeypatch.setattr("freshrank_jobs.extract.engine.DRIVER_BYTES", driver_bytes)
        assert Prediction(services, spec, folder, keep=["n", "half"]).write(tmp_path / place) == 1000
        scored = pq.read_table(tmp_path / place)
        assert scored["n"].to_pylist() == list(range(1000))
        assert scored["half"].to_pylist() == ["0"] * 500 + ["1"] * 500
        np.testing.assert_allclose(np.column_stack([scored["click"], scored["skip"]]), expected, atol=1e-5, rtol=0)

    without_server = services.model_copy(update={"serving_url": None})
    Prediction(without_server, spec, tmp_path / "2020-01-01.parquet").write(tmp_path / "scores.parquet")
    np.testing.assert_allclose(pd.read_parquet(tmp_path / "scores.parquet"), expected, atol=1e-5, rtol=0)

    # MLflow's copy, on rows as callers send them.
    probe, model = context.run().require(Probe), mlflow.pyfunc.load_model("models:/parity@champion")
    from_servers = ServingClient(services.serving_url, "parity").predict(probe.inputs, ["click", "skip"])
    frame = pd.DataFrame(probe.inputs).replace("", None)
    np.testing.assert_allclose(model.predict(frame), pd.DataFrame(from_servers), atol=1e-5, rtol=0)
    assert model.predict(model.input_example).shape == (3, 2)


HEADERLESS = make_spec(
    logs={"path": "/{day}", "format": "csv", "delimiter": "::", "columns": ["user", "price", "clicked"]},
    features={"categorical": ["user"], "numeric": ["price"]},
)


def read(settings, path, text, spec=HEADERLESS):
    """Return the rows as the model gets them."""
    path.write_text(text)
    requests = Rows.open(list_files(str(path)), spec).read(lambda: local_session(settings, 0))
    sent = [row.values() for request, _ in requests for row in request.to_pylist()]
    return [tuple(None if value != value else value for value in row) for row in sent]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("rows.dat", "9::2::0\n1::::1\n"),
        ("rows.csv", "price,user\n2,9\n,1\n"),
        ("rows.jsonl", '{"user": 9, "price": 2}\n{"user": 1}\n'),
    ],
)
def test_rows_may_be_laid_out_as_the_logs_or_name_their_columns(settings, tmp_path, name, text):
    assert read(settings, tmp_path / name, text) == [("9", 2.0), ("1", None)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"user": 1}\n', "no column 'price'"),
        ('{"user": 1, "price": 1}\n{"user": 1, "price": "low"}\n', "Row 2 .* price is not a number"),
        ('{"user": 1, "price": 1}\n{"user"\n', "Row 2 .* malformed"),
    ],
)
def test_an_unreadable_row_is_named_and_nothing_is_scored(settings, tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(settings, tmp_path / "rows.jsonl", text)


def test_a_damaged_export_is_an_error_and_no_crash(tmp_path):
    (tmp_path / "saved_model.pb").write_bytes(b"half a model")
    with pytest.raises(DamagedError, match="The model's files cannot be loaded"):
        SavedModel(tmp_path)


def test_with_nothing_live_it_says_so(services, tmp_path):
    (tmp_path / "rows.csv").write_text("user\n1\n")
    with pytest.raises(PermanentError, match="No model of shop is live"):
        list(Prediction(services, HEADERLESS, tmp_path / "rows.csv").lines())


@pytest.mark.usefixtures("spark")
def test_an_id_is_one_key_in_any_type_and_derived_columns_are_worked_out(settings, tmp_path):
    derive = {"twice": "price * 2", "more": "twice + 1", "unused": "clicked + 1"}
    spec = make_spec(logs={"path": "/{day}", "derive": derive}, features={"categorical": ["user"], "numeric": ["more"]})
    users = ["42", "42.0", '"42"', '"042"', str(2**63 - 1)]
    found = read(settings, tmp_path / "rows", "".join(f'{{"user": {user}, "price": 0.5}}\n' for user in users), spec)
    assert found == [(user, 2) for user in ("42", "42", "42", "042", "9223372036854775807")]
