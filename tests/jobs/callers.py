"""A model server with both of its ports, and applications that call it steadily."""

import re
import signal
import subprocess
import sys
import threading
from collections import Counter
from contextlib import contextmanager

import grpc
import httpx
import tensorflow as tf
from tensorflow_serving.apis.predict_pb2 import PredictRequest
from tensorflow_serving.apis.prediction_service_pb2_grpc import PredictionServiceStub

from tests.terminal import Terminal

SERVE = """
import sys
from freshrank_jobs.cli.main import main
from freshrank_jobs.server import main as server
server.POLL_SECONDS = float(sys.argv.pop(1))
main()
"""


@contextmanager
def serving(settings, poll_seconds=0.2):
    """Yield the settings with the server's address, and its address for gRPC."""
    command = [sys.executable, "-P", "-c", SERVE, str(poll_seconds), "serve", "--port=0", "--grpc-port=0"]
    with subprocess.Popen(
        command, env=Terminal(settings.home).environment, stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            rest, rpc = re.findall(r"127\.0\.0\.1:\d+", server.stderr.readline())
            yield settings.model_copy(update={"serving_url": f"http://{rest}"}), rpc
        finally:
            server.send_signal(signal.SIGINT)


def by_rest(url, route, body):
    http = httpx.Client(base_url=url, trust_env=False, timeout=60)
    return lambda: http.post(f"/v1/models/{route}:predict", json=body).raise_for_status() and "answered"


def by_grpc(address, name, row, **route):
    """This caller has TensorFlow Serving's own stubs, and never changes."""
    stub = PredictionServiceStub(grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]))
    inputs = {key: tf.make_tensor_proto([value]) for key, value in row.items()}
    request = PredictRequest(model_spec={"name": name, **route}, inputs=inputs)
    return lambda: stub.Predict(request, timeout=60).model_spec.version.value % 10**6


@contextmanager
def steadily(**callers):
    """Yield how often each caller has had each answer or error. Each is also called at the start and at the end."""
    answers, done = {name: Counter() for name in callers}, threading.Event()

    def call_all():
        for name, call in callers.items():
            try:
                answers[name][call()] += 1
            except Exception as error:
                answers[name][f"failed: {error}"] += 1

    def keep_calling():
        while not done.wait(0.03):
            call_all()

    call_all()
    thread = threading.Thread(target=keep_calling)
    thread.start()
    try:
        yield answers
    finally:
        done.set()
        thread.join()
        call_all()
