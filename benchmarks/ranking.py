"""One user and 200 candidates through `rank`, beside the same rows through `serving_default`, on the embedded server.

The export comes from a real extraction, and carries a million users and 100,000 items. Its weights are untrained.
"""

import json
import re
import signal
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import grpc
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import tensorflow as tf
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

from benchmarks.race import Figures, Rounds, race
from benchmarks.whole_runs import COMMAND, own_environment
from benchmarks.workload import DAY, Scale
from freshrank.clients.serving import ServingClient
from freshrank.periods import end_of
from freshrank.records.interface import DEFAULT, RANK
from freshrank.records.shards import read_sample
from freshrank.settings import Settings
from freshrank.spec import Spec
from freshrank.state.bundles import open_bundle
from freshrank.state.releases import Snapshot
from freshrank_jobs.context import Context
from freshrank_jobs.release import fleet as verification
from freshrank_jobs.release.folder import Entry, ServingFolder
from freshrank_jobs.spark import local_session
from freshrank_jobs.stages.extract import extract
from freshrank_models.export import export
from freshrank_models.training import checkpoint
from freshrank_models.training.starts import start

CANDIDATES, REQUESTS, BUSY_USERS = 200, 300, 1000
FEATURES = {
    "categorical": ["user", "item", "device", "country", "plan", "topic", "author"],
    "numeric": ["account_age", "words"],
    "multi": {"tags": {}},
    "counters": {"item_stats": {"by": "item", "windows": ["1h", "1d"]}, "taste": {"by": ["user", "topic"]}},
    "sequences": {"recent": {"by": "user", "of": "item", "length": 50}},
}


def run(folder: Path, scale: Scale) -> Rounds:
    settings = Settings(home=folder / "home")
    users, items = _write_logs(folder, scale.rows(1_000_000), scale.rows(100_000))
    _export(folder, settings)
    chosen = items.take(np.random.default_rng(1).integers(0, len(items), CANDIDATES)).to_pydict()
    (user,) = users.slice(0, 1).to_pylist()
    by_ids = {"user": user["user"], "device": "ios", "item": chosen["item"]}
    whole = chosen | {name: [value] * CANDIDATES for name, value in (user | {"device": "ios"}).items()}
    command = [*COMMAND, "serve", "--port=0", "--grpc-port=0"]
    with subprocess.Popen(command, env=own_environment(settings.home), stderr=subprocess.PIPE, text=True) as server:
        try:
            said = server.stderr.readline() if server.stderr else ""
            if not (ports := re.findall(r"127\.0\.0\.1:\d+", said)):
                sys.exit(said)
            rest = ServingClient(f"http://{ports[0]}", "shop")
            verification.await_load(rest, 1, False, lambda: None)
            stub = prediction_service_pb2_grpc.PredictionServiceStub(grpc.insecure_channel(ports[-1]))
            contenders = {}
            for signature, inputs in ((RANK, by_ids), (DEFAULT, whole)):
                request = _as_proto(signature, inputs)
                send = partial(rest.predict, inputs, ["click"], signature=signature)
                contenders[f"{signature}, REST"] = partial(_cost, server.pid, send, len(json.dumps(inputs)))
                contenders[f"{signature}, gRPC"] = partial(
                    _cost, server.pid, partial(stub.Predict, request), request.ByteSize()
                )
            scores = (
                rest.predict(own, ["click"], signature=name)["click"]
                for name, own in ((RANK, by_ids), (DEFAULT, whole))
            )
            np.testing.assert_allclose(next(scores), next(scores), atol=1e-6)
            return race(contenders, scale.rounds)
        finally:
            server.send_signal(signal.SIGINT)


def _cost(server: int, send: Callable[[], object], size: int) -> Figures:
    process = psutil.Process(server)
    send()
    before = sum(process.cpu_times()[:2])
    for _ in range(REQUESTS):
        send()
    spent = sum(process.cpu_times()[:2]) - before
    return {"cpu_ms": 1000 * spent / REQUESTS, "bytes": size, "server_mb": process.memory_info().rss / 1e6}


def _as_proto(signature: str, inputs: dict[str, Any]) -> Any:
    tensors = {name: tf.make_tensor_proto(values) for name, values in inputs.items()}
    return predict_pb2.PredictRequest(model_spec={"name": "shop", "signature_name": signature}, inputs=tensors)


def _write_logs(folder: Path, users: int, items: int) -> tuple[pa.Table, pa.Table]:
    """Every user clicks twice, and the first thousand have full histories."""
    rng = np.random.default_rng(0)

    def ids(prefix: str, numbers: np.ndarray) -> pa.Array:
        return pa.array(np.char.add(prefix, numbers.astype(str)))

    def drawn(prefix: str, values: int, count: int) -> pa.Array:
        return ids(prefix, rng.integers(0, values, count))

    of_users = {
        "country": drawn("country", 50, users),
        "plan": drawn("plan", 4, users),
        "account_age": rng.random(users).round(3),
    }
    of_items = {
        "topic": drawn("topic", 100, items),
        "author": drawn("author", 5000, items),
        "words": rng.integers(100, 999, items) * 1.0,
    }
    tags = ["|".join(own) for own in np.char.add("tag", rng.integers(0, 500, (items, 3)).astype(str))]
    tables = (
        pa.table({"user": ids("user", np.arange(users)), **of_users}),
        pa.table({"item": ids("item", np.arange(items)), **of_items, "tags": tags}),
    )
    user = np.append(np.tile(np.arange(users), 2), np.tile(np.arange(min(BUSY_USERS, users)), 200))
    logs = {
        "at": np.datetime64(DAY, "s") + rng.integers(0, 86_400, len(user)),
        "user": ids("user", user),
        "item": drawn("item", items, len(user)),
        "device": drawn("device", 3, len(user)),
        "clicked": (np.arange(len(user)) < 2 * users) | (rng.random(len(user)) < 0.5),
    }
    for name, table in zip(("users", "items", "logs"), (*tables, pa.table(logs)), strict=True):
        pq.write_table(table, folder / f"{name}.parquet", row_group_size=250_000)
    return tables


def _export(folder: Path, settings: Settings) -> None:
    joins = [{"path": f"{folder}/{key}s.parquet", "key": key} for key in ("user", "item")]
    logs = {"path": f"{folder}/logs.parquet", "time": "at", "joins": joins}
    spec = Spec.model_validate({"name": "shop", "logs": logs, "labels": {"click": "clicked"}, "features": FEATURES})
    spark, context = local_session(settings, 1 << 30), Context(settings, spec, DAY)
    workspace, dataset = context.workspace, Context(settings, spec, DAY, extract(context)).dataset()
    spark.stop()
    slices = workspace.manifest(DAY, dataset.revisions[DAY]).slices
    (model := folder / "model").mkdir()
    trainer, _ = start(model, workspace.records, slices, spec)
    assert trainer.ranker.informed is not None
    trainer.ranker.informed.assign(np.ones(trainer.ranker.schema.numbers, np.bool_))
    checkpoint.save(trainer, model)
    snapshot = Snapshot(
        fits="", cutoff=end_of(DAY, "UTC"), history=dataset.snapshot, joined_tables=dataset.joined_tables
    )
    bundle = open_bundle(snapshot, workspace, spec)
    print({name: f"{size / 1e6:.0f} MB" for name, size in bundle.sizes().items()}, file=sys.stderr)
    serving, sample = ServingFolder(settings), read_sample(workspace.records, slices[0])
    serving.stage("shop", 1, "", lambda target: export(checkpoint.load(model), sample, target, bundle))
    serving.configure("shop", Entry(versions=frozenset({1}), stable=1))
