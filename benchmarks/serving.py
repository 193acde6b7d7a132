"""Steady gRPC traffic to a large model, through promotions and rollbacks: `python -m benchmarks.serving`.

The model is the demo's, trained by a real run. Random keys are then added to its table, until it has as many as asked.
"""

import argparse
import gc
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import grpc
import numpy as np
import psutil
import tensorflow as tf
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

from benchmarks.whole_runs import COMMAND, own_environment
from freshrank.clients.serving import STABLE
from freshrank.evaluation.results import Probe
from freshrank.lifecycle.versions import version_served_as
from freshrank.settings import Settings
from freshrank.spec.loading import load_spec
from freshrank.startup import start_lean
from freshrank.state.bundles import bundle_of
from freshrank.state.runs import Run, Versions
from freshrank.state.workspace import open_workspace
from freshrank_jobs.cli.demo import DAYS, HISTORY, ROWS_A_DAY
from freshrank_jobs.release import overrides
from freshrank_jobs.release.folder import Entry, ServingFolder
from freshrank_jobs.simulate import Workload
from freshrank_jobs.simulate.write import simulate
from freshrank_jobs.training.served_model import as_served, sample_of
from freshrank_models.embedding.table import FloatTable, KeyMap
from freshrank_models.export import export

CANDIDATES, TIMEOUT_SECONDS = 50, 10
NAME, OLDER, NEWER = "serving_benchmark", 1, 2


class Reply(NamedTuple):
    due: float
    came: float
    version: int | None  # None if it failed


def main() -> None:
    start_lean()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keys", type=int, default=20_000_000)
    parser.add_argument("--rate", type=float, default=400, help="requests a second")
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--releases", type=int, default=100, help="over which the server's memory is followed")
    parser.add_argument("--grpc", metavar="HOST:PORT", help="your own server, as FRESHRANK_SERVING_* describe it")
    given = parser.parse_args()
    servers = {
        name: value for name, value in os.environ.items() if given.grpc and name.startswith("FRESHRANK_SERVING_")
    }
    with tempfile.TemporaryDirectory() as home:
        environment = own_environment(Path(home)) | servers
        os.environ.clear()
        os.environ.update(environment)
        settings = Settings()
        spec = simulate(settings.home / NAME, Workload.FEED, NAME, DAYS[:2], ROWS_A_DAY, 0, more_features=HISTORY)

        def freshrank(command: str, *arguments: object) -> None:
            line = [*COMMAND, command, str(spec), *map(str, arguments)]
            subprocess.run(line, check=True, stdout=sys.stderr)

        promote, roll_back = partial(freshrank, "promote", "--reason=a benchmark"), partial(freshrank, "rollback")

        def operate() -> dict[str, float]:
            time.sleep(given.seconds / 12)
            begun = time.perf_counter()
            promote(NEWER)
            promoted = time.perf_counter()
            time.sleep(given.seconds / 12)
            decided = time.perf_counter()
            roll_back()
            return {"promotion": promoted - begun, "decided": decided}

        freshrank("run", "--day", DAYS[0], "--to", DAYS[1])
        requests = _requests(_enlarge(settings, given.keys))
        serving = nullcontext((given.grpc, None)) if given.grpc else _embedded()
        with serving as (address, server), grpc.insecure_channel(address) as channel:
            promote(OLDER)
            send = partial(_send, prediction_service_pb2_grpc.PredictionServiceStub(channel), requests, given.rate)
            found: dict[str, Any] = {"quiet": _figures(send(given.seconds)), "releasing": [], "server_mb": []}
            for _ in range(given.rounds):
                with ThreadPoolExecutor(1) as beside:
                    operating, replies = beside.submit(operate), send(given.seconds)
                found["releasing"].append(_figures(replies) | _changes(replies, operating.result()))
            print(json.dumps(found), file=sys.stderr)
            for _ in range(given.releases // 2 if server else 0):
                overrides.promote(settings, load_spec(spec), NEWER, "a benchmark", "to follow the memory")
                send(0.25)
                overrides.roll_back(settings, load_spec(spec), None, "a benchmark", "to follow the memory")
                send(1)
                found["server_mb"].append(server and round(server.memory_info().rss / 1e6))
        _take_off(settings)
    print(json.dumps(found))


def _enlarge(settings: Settings, count: int) -> Probe:
    """Export both versions again with so many keys, and take the small exports off the server."""
    workspace, rng = open_workspace(settings, NAME), np.random.default_rng(0)
    for version in Versions(workspace).last_live(2):
        ranker = as_served(run := Run(workspace, version.run))
        fields, own, values = ranker.key_map.fields, ranker.key_map.keys, ranker.table.values.numpy()
        keys = np.sort(np.append(own, rng.integers(-(2**63), 2**63 - 1, max(count - len(own), 0))))
        table = rng.random((fields + len(keys), values.shape[1]), np.float32)
        table[:fields], table[fields + np.searchsorted(keys, own)] = values[:fields], values[fields:]
        ranker.key_map, ranker.table = KeyMap(fields, keys), FloatTable(table, ranker.architecture.vector_width)
        run.export.discard()
        with run.export.staged() as folder:
            export(ranker, sample_of(run.require(Probe), ranker.schema), folder, bundle_of(workspace, run.plan))
    _take_off(settings)
    return run.require(Probe)


def _take_off(settings: Settings) -> None:
    ServingFolder(settings).configure(NAME, Entry())
    ServingFolder(settings).prune(NAME, ())
    (settings.serving_folder / f"releases/{NAME}.json").unlink(missing_ok=True)


def _requests(probe: Probe) -> list[Any]:
    requests = []
    for start in range(0, len(next(iter(probe.scores.values()))) - CANDIDATES + 1, CANDIDATES):
        inputs = {
            name: tf.make_tensor_proto(values[start : start + CANDIDATES]) for name, values in probe.inputs.items()
        }
        requests.append(predict_pb2.PredictRequest(model_spec={"name": NAME, "version_label": STABLE}, inputs=inputs))
    return requests


def _send(stub: Any, requests: list[Any], rate: float, seconds: float) -> list[Reply]:
    """Each request leaves when it is due, whatever has become of the others, and its time counts from then."""
    replies, answered = list[Reply](), threading.Semaphore(0)

    def note(due: float, call: Any) -> None:
        version = None if call.exception() else version_served_as(call.result().model_spec.version.value)
        replies.append(Reply(due, time.perf_counter(), version))
        answered.release()

    gc.freeze()  # A collection among TensorFlow's objects would stop the sender, and be counted against the server.
    started, count = time.perf_counter(), round(rate * seconds)
    for number in range(count):
        due = started + number / rate
        time.sleep(max(due - time.perf_counter(), 0))
        stub.Predict.future(requests[number % len(requests)], TIMEOUT_SECONDS).add_done_callback(partial(note, due))
    for _ in range(count):
        answered.acquire()
    return sorted(replies)


def _figures(replies: list[Reply]) -> dict[str, object]:
    milliseconds = [1000 * (reply.came - reply.due) for reply in replies]
    return {
        "requests": len(replies),
        "failed": sum(reply.version is None for reply in replies),
        **{f"p{share}_ms": round(np.percentile(milliseconds, share), 1) for share in (50, 99, 100)},
    }


def _changes(replies: list[Reply], moments: dict[str, float]) -> dict[str, object]:
    last = max((reply.came for reply in replies if reply.version == NEWER), default=None)
    # Unless the traffic saw both changes, the figures say nothing of them.
    both = last is not None and replies[-1].version == OLDER
    return {
        "both_changes_under_load": both,
        "promotion_seconds": round(moments["promotion"], 1),
        "rollback_live_after_seconds": round(last - moments["decided"], 2) if last and both else None,
    }


@contextmanager
def _embedded() -> Iterator[tuple[str, psutil.Process]]:
    command = [*COMMAND, "serve", "--port=0", "--grpc-port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            said = server.stderr.readline() if server.stderr else ""
            if not (address := re.search(r"gRPC at ([\d.:]+)", said)):
                sys.exit(said)
            yield address[1], psutil.Process(server.pid)
        finally:
            server.send_signal(signal.SIGINT)


if __name__ == "__main__":
    main()
