"""Ids of every type that logs can hold, alone and in lists, get the training score through every interface."""

import json
from dataclasses import replace
from datetime import date, time, timedelta
from decimal import Decimal

import mlflow
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from mlflow.exceptions import MlflowException
from mlflow.pyfunc import scoring_server

from freshrank.records.interface import MOST_CANDIDATES
from freshrank_client import Client
from freshrank_jobs.cli.predict import Prediction
from freshrank_jobs.context import Context
from freshrank_jobs.stages.runner import run_stage
from freshrank_models.inputs.pipeline import input_pipeline
from freshrank_models.training import checkpoint
from tests.builders import DAY, STAGES, make_spec, manifests_of
from tests.client.test_values import without_uuids

ROWS, ASKED, DISTINCT, TOLERANCE = 3000, 60, 4, 1e-6


def random_ids(rng):
    """Draw a few ids of each type."""

    def integers(low, high, kind=np.int64):
        return pa.array(rng.integers(low, high, DISTINCT, kind))

    def fractions(low, high):
        return rng.random(DISTINCT) * 10.0 ** rng.integers(low, high, DISTINCT)

    return {
        "small": integers(-128, 127, np.int8),
        "long": integers(2**53, 2**63 - 1),
        "unsigned": integers(2**63, 2**64 - 1, np.uint64),
        "whole": integers(0, 2**53).cast(pa.float64()),
        "double": pa.array(fractions(-9, 14)),
        "single": pa.array(fractions(-9, 5).astype(np.float32)),
        "widened": pa.array(fractions(0, 2).astype(np.float32).astype(np.float64)),
        "sku": integers(0, 10**6).cast(pa.decimal128(38, 9)),
        "tier": pa.array(fractions(0, 2).round(1)).cast(pa.decimal128(6, 2), safe=False),
        "flag": pa.array([True, False] * (DISTINCT // 2)),
        "a text": pa.array(["007", "Zürich", "4.2E1", "2025-01-01T18:00:00Z"]),
        "category": integers(0, 1000).cast(pa.string()).dictionary_encode(),
        "raw": pa.array([b"ascii", *(rng.bytes(5) + b"\0" for _ in range(DISTINCT - 1))]),
        "uid": pa.array([rng.bytes(16) for _ in range(DISTINCT)], pa.uuid()),
        "date": integers(0, 20_000, np.int32).cast(pa.date32()),
        "local": integers(0, 2 * 10**12).cast(pa.timestamp("ms")),
        "instant": integers(10**14, 2 * 10**15).cast(pa.timestamp("us", "Europe/Berlin")),
        "clock": integers(0, 86_400_000, np.int32).cast(pa.time32("ms")),
        "span": integers(0, 10**6).cast(pa.duration("s")),
    }


def logs(ids, rng, day, count):
    def drawn(values, count):
        return values.take(pa.array(rng.integers(0, DISTINCT, count), mask=rng.random(count) < 0.1))

    item, seconds = rng.integers(0, 10, count), np.sort(rng.integers(0, 86_400, count))
    start = pd.Timestamp(day, tz="Asia/Kolkata").timestamp()
    columns = {"n": np.arange(count), "item": item, "clicked": rng.random(count) < np.where(item % 2, 0.7, 0.1)}
    columns["at"] = pa.array(int(start) + seconds).cast(pa.timestamp("s", "UTC"))
    columns["price"] = drawn(pa.array([1, 5, 20, 90]), count)
    for name, values in ids.items():
        ends = np.append(0, np.cumsum(rng.integers(0, 3, count))).astype(np.int32)
        columns[name] = drawn(values, count)
        columns[f"{name}s"] = pa.ListArray.from_arrays(ends, values.take(rng.integers(0, DISTINCT, ends[-1])))
    return pa.table(columns)


class Trained:
    """A live model, some other rows of its logs, and the scores that the trainer gives the reader's records of them."""

    def __init__(self, settings, folder):
        rng = np.random.default_rng(0)
        self.ids, self.file = random_ids(rng), folder / "2020-01-01.parquet"
        pq.write_table(logs(self.ids, rng, DAY, ROWS), folder / f"{DAY}.parquet")
        pq.write_table(logs(self.ids, rng, "2020-01-01", ASKED), self.file)
        pq.write_table(pa.table({"item": range(10), "brand": list("ABCDEABCDE")}), folder / "items.parquet")
        joins = [{"path": f"{folder}/items.parquet", "key": "item"}]
        self.spec = make_spec(
            name="typed",
            logs={"path": f"{folder}/{{day}}.parquet", "time": "at", "timezone": "Asia/Kolkata", "joins": joins},
            train={"history": "1d"},
            gate={"min_auc": 0.5, "max_miscalibration": 5},
            features={
                "categorical": ["item", "brand", *self.ids],
                "numeric": ["n", "price"],
                "multi": {f"{name}s": {} for name in self.ids},
                "time": ["hour"],
                "wide_crosses": [],
            },
        )
        self.settings, context = settings, Context(settings, self.spec, DAY)
        for stage in STAGES:
            context = replace(context, source=run_stage(stage, context))
        workspace, ranker = context.workspace, checkpoint.load(context.run().checkpoint.folder)
        (asked,) = manifests_of(workspace, run_stage("extract", Context(settings, self.spec, "2020-01-01")))
        (batch,) = input_pipeline(ranker.schema).batches(workspace.records, asked.slices, ranker.key_map, ASKED)
        self.scores = ranker.scores(batch.inputs).numpy()[np.argsort(batch.inputs.numbers[:, 0]), 0]
        self.rows, self.model = pq.read_table(self.file), mlflow.pyfunc.load_model("models:/typed@champion")

    def frame(self):
        """pandas' own default would round the long integers, because their columns have nulls."""
        rows = self.rows.drop_columns("uids").append_column("uids", without_uuids(self.rows["uids"].combine_chunks()))
        return rows.to_pandas(types_mapper={pa.int64(): pd.Int64Dtype(), pa.uint64(): pd.UInt64Dtype()}.get)

    def agrees_with(self, scores):
        np.testing.assert_allclose(scores, self.scores, atol=TOLERANCE, rtol=0)

    def by_the_scoring_server(self, body):
        schema = self.model.metadata.get_input_schema()
        reply = scoring_server.invocations(json.dumps(body), "application/json", self.model, schema)
        return [row["click"] for row in json.loads(reply.response)["predictions"]]


@pytest.fixture(scope="module")
def trained(services, tmp_path_factory, spark):
    return Trained(services, tmp_path_factory.mktemp("typed"))


@pytest.fixture
def client(trained):
    with Client(trained.settings.serving_url, "typed", timeout=60) as client:
        yield client


def timed(rows):
    return rows.append_column("request_time", rows["at"])


def test_a_wrong_text_for_any_of_the_ids_would_show_in_the_scores(trained, client):
    rows = timed(trained.rows).to_pylist()
    for column in (*trained.ids, *(f"{name}s" for name in trained.ids)):
        strange = [row | {column: "a stranger"} if row[column] not in (None, []) else row for row in rows]
        assert np.abs(client.rank({}, strange).scores - trained.scores).max() > 10 * TOLERANCE, column


def test_predict_gives_the_training_score(trained):
    lines = Prediction(trained.settings, trained.spec, trained.file).lines()
    trained.agrees_with([json.loads(line)["click"] for line in lines])


def test_the_client_gives_the_training_score(trained, client):
    frame = trained.frame().rename(columns={"at": "request_time"})
    for candidates in (timed(trained.rows).to_pylist(), timed(trained.rows), frame, frame.to_dict("records")):
        trained.agrees_with(client.rank({}, candidates).scores)
    trained.agrees_with([client.rank(user, [{}]).scores[0] for _, user in frame.iterrows()])


def test_the_mlflow_model_gives_the_training_score_and_looks_up_joined_columns(trained):
    with_arrows_types = trained.rows.to_pandas(types_mapper=pd.ArrowDtype)
    for frame in (trained.frame(), trained.frame().astype(object), with_arrows_types):
        trained.agrees_with(trained.model.predict(frame)["click"])
    assert np.abs(trained.model.predict(trained.frame().assign(brand="A"))["click"] - trained.scores).max() > 1e-4


def test_the_scoring_server_gives_the_training_score(trained):
    def as_json(value):
        if isinstance(value, bytes):
            return value.decode() if value == b"ascii" else value.hex()
        if isinstance(value, date | time):
            return value.isoformat()
        if isinstance(value, timedelta):
            return value.total_seconds()
        return float(value) if isinstance(value, Decimal) else str(value)

    rows = json.loads(json.dumps(trained.rows.to_pylist(), default=as_json))
    trained.agrees_with([trained.by_the_scoring_server({"dataframe_records": [row]})[0] for row in rows])
    with pytest.raises(MlflowException, match=r"cannot take .* has lost digits, so pass the id as text"):
        trained.by_the_scoring_server({"dataframe_records": rows})
    rows = [row | {name: row[name] and str(row[name]) for name in ("long", "unsigned")} for row in rows]
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    split = {"columns": list(columns), "data": [list(row.values()) for row in rows]}
    for body in ({"dataframe_records": rows}, {"dataframe_split": split}, {"inputs": rows}, {"inputs": columns}):
        trained.agrees_with(trained.by_the_scoring_server(body))


def test_the_scoring_server_takes_columns_that_are_all_text(trained):
    frame = trained.model.input_example.astype(str)
    expected = trained.model.predict(frame.assign(price="5"))["click"].tolist()
    assert trained.by_the_scoring_server({"inputs": frame.assign(price="5").to_dict("list")}) == expected


@pytest.mark.parametrize(("column", "named"), [("small", "small"), ("a text", "a text"), ("at", "request_time")])
def test_the_mlflow_model_names_an_absent_column(trained, column, named):
    with pytest.raises(MlflowException, match=rf"(missing inputs \['|needs ){named}"):
        trained.model.predict(trained.frame().drop(columns=column))


def test_the_client_refuses_too_many_candidates_and_batches_take_any_number(trained, client, tmp_path):
    (user,) = timed(trained.rows).slice(0, 1).to_pylist()
    assert len(client.rank(user, [{"item": 1}] * MOST_CANDIDATES).scores) == MOST_CANDIDATES
    with pytest.raises(ValueError, match="A request may have 10,000 candidates, and this has 10,001"):
        client.rank(user, [{"item": 1}] * (MOST_CANDIDATES + 1))

    at = np.arange(MOST_CANDIDATES + 1) % ASKED
    np.testing.assert_allclose(trained.model.predict(trained.frame().iloc[at])["click"], trained.scores[at], atol=1e-5)
    rows = trained.rows.append_column("brand", pa.array(list("ABCDEABCDE")).take(trained.rows["item"]))
    pq.write_table(rows.take(at), tmp_path / "many.parquet")
    lines = Prediction(trained.settings, trained.spec, tmp_path / "many.parquet").lines()
    np.testing.assert_allclose([json.loads(line)["click"] for line in lines], trained.scores[at], atol=1e-5)


def test_a_batch_may_have_more_list_items_than_one_request(trained):
    frame = trained.frame().iloc[[0] * 200].assign(smalls="|".join(["1"] * 6000))
    assert trained.model.predict(frame)["click"].nunique() == 1
