"""Steady gRPC traffic to the demo's model, through a promotion and a rollback: `python -m benchmarks.serving`.

Run `freshrank demo` first, under the same settings. It changes which of the demo's versions is live.
"""

import argparse
import json
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import grpc
import numpy as np
import tensorflow as tf
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

from freshrank.clients.serving import STABLE
from freshrank.evaluation.results import Probe
from freshrank.settings import load_settings
from freshrank.startup import start_lean
from freshrank.state.opening import open_workspace
from freshrank.state.releases import ReleaseLog
from freshrank.state.runs import Run
from freshrank_jobs.cli.demo import NAME
from freshrank_jobs.simulate.write import SPEC_FILE

CANDIDATES, TIMEOUT_SECONDS = 50, 10
COMMAND = [sys.executable, "-P", "-m", "freshrank_jobs.cli"]


class Reply(NamedTuple):
    due: float
    came: float
    version: int | None  # None if it failed


def main() -> None:
    start_lean()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--grpc", metavar="HOST:PORT", help="your own server; by default, `freshrank serve` is started")
    parser.add_argument("--rate", type=float, default=400, help="requests a second")
    parser.add_argument("--seconds", type=float, default=60)
    given, settings = parser.parse_args(), load_settings()
    releases, spec = ReleaseLog(open_workspace(settings, NAME)), str(settings.home / NAME / SPEC_FILE)
    if len(versions := {change.version for change in releases.newest(100).values()}) < 2:
        parser.error("the demo has not had two versions live. Run `freshrank demo` first")
    older, newest = sorted(versions)[-2:]

    def override(*arguments: object) -> None:
        command = [*COMMAND, str(arguments[0]), spec, *map(str, arguments[1:]), "--reason=a benchmark"]
        subprocess.run(command, check=True, stdout=sys.stderr)

    def operate() -> dict[str, float]:
        time.sleep(given.seconds / 12)
        begun = time.perf_counter()
        override("promote", newest)
        promoted = time.perf_counter()
        time.sleep(given.seconds / 12)
        decided = time.perf_counter()
        override("rollback")
        return {"promotion": promoted - begun, "decided": decided}

    requests = _requests(Run(releases.workspace, releases.fallbacks(1)[0].run).require(Probe))
    with nullcontext(given.grpc) if given.grpc else _embedded() as address, grpc.insecure_channel(address) as channel:
        override("promote", older)  # Unloads the newest, so that its promotion takes every step.
        stub = prediction_service_pb2_grpc.PredictionServiceStub(channel)
        stub.Predict(requests[0], timeout=60, wait_for_ready=True)
        with ThreadPoolExecutor(1) as beside:
            operating = beside.submit(operate)
            replies = _send(stub, requests, given.rate, given.seconds)
    print(json.dumps(_figures(replies, operating.result(), older, newest), indent=1))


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
        version = None if call.exception() else call.result().model_spec.version.value
        replies.append(Reply(due, time.perf_counter(), version))
        answered.release()

    started, count = time.perf_counter(), round(rate * seconds)
    for number in range(count):
        due = started + number / rate
        time.sleep(max(due - time.perf_counter(), 0))
        stub.Predict.future(requests[number % len(requests)], TIMEOUT_SECONDS).add_done_callback(partial(note, due))
    for _ in range(count):
        answered.acquire()
    return sorted(replies)


def _figures(replies: list[Reply], moments: dict[str, float], older: int, newest: int) -> dict[str, object]:
    milliseconds = [1000 * (reply.came - reply.due) for reply in replies]
    last = max((reply.came for reply in replies if reply.version == newest), default=None)
    # Unless the traffic saw both changes, the figures say nothing of them.
    both = last is not None and replies[-1].version == older
    return {
        "requests": len(replies),
        "failed": sum(reply.version is None for reply in replies),
        **{f"p{share}_ms": round(np.percentile(milliseconds, share), 1) for share in (50, 99, 100)},
        "both_changes_under_load": both,
        "promotion_seconds": round(moments["promotion"], 1),
        "rollback_live_after_seconds": round(last - moments["decided"], 2) if last and both else None,
    }


@contextmanager
def _embedded() -> Iterator[str]:
    with subprocess.Popen(
        [*COMMAND, "serve", "--port=0", "--grpc-port=0"], stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            said = server.stderr.readline() if server.stderr else ""
            if not (address := re.search(r"gRPC at ([\d.:]+)", said)):
                sys.exit(said)
            yield address[1]
        finally:
            server.send_signal(signal.SIGINT)


if __name__ == "__main__":
    main()
