"""A model server as a black box. FRESHRANK_TEST_SERVER names a `tensorflow_model_server` to test in place of ours."""

import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress

import grpc
import httpx
import pytest
import tensorflow as tf

REAL = os.environ.get("FRESHRANK_TEST_SERVER")
FLAGS = [
    "--model_config_file_poll_wait_seconds=1",
    "--allow_version_labels_for_unavailable_models=true",
    "--max_num_load_retries=0",
    "--num_load_threads=2",
]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Server:
    def __init__(self, folder, saved):
        self.folder, self.saved, self.entries = folder, saved, {}

    def add(self, name, version):
        return shutil.copytree(self.saved, self.folder / name / str(version))

    def configure(self, name, versions=(), stable=None, path=None, platform="tensorflow"):
        listed = " ".join(f"versions: {version}" for version in versions)
        self.entries[name] = (
            f'config {{ name: "{name}" base_path: "{path or self.folder / name}" model_platform: "{platform}" '
            + (f"model_version_policy {{ specific {{ {listed} }} }} " if versions else "")
            + (f'version_labels {{ key: "stable" value: {stable} }} ' if stable else "")
            + "}"
        )
        self.write()

    def write(self, text=None):
        whole = f"model_config_list {{ {' '.join(self.entries.values())} }}"
        (self.folder / "next").write_text(whole if text is None else text)
        (self.folder / "next").replace(self.folder / "models.config")

    def start(self):
        rest, rpc = free_port(), free_port()
        ours = [sys.executable, "-m", "freshrank_jobs.cli", "serve", f"--port={rest}", f"--grpc-port={rpc}"]
        real = [REAL, f"--rest_api_port={rest}", f"--port={rpc}", f"--model_config_file={self.folder}/models.config"]
        (self.folder / "monitoring.config").write_text("prometheus_config { enable: true }")
        real.append(f"--monitoring_config_file={self.folder}/monitoring.config")
        environment = os.environ | {"FRESHRANK_SERVING_FOLDER": str(self.folder)}
        with (self.folder / "log").open("w") as log:
            self.process = subprocess.Popen([*real, *FLAGS] if REAL else ours, env=environment, stderr=log)
        self.http = httpx.Client(base_url=f"http://127.0.0.1:{rest}", timeout=120, trust_env=False)
        self.channel = grpc.insecure_channel(f"127.0.0.1:{rpc}", [("grpc.enable_http_proxy", 0)])

    def states(self, name):
        entries = self.http.get(f"/v1/models/{name}").json().get("model_version_status", [])
        return [(int(entry["version"]), entry["state"], entry["status"]["error_code"]) for entry in entries]

    def answering(self, route):
        return int(self.http.get(f"/v1/models/{route}/metadata").json()["model_spec"]["version"])

    def comes_to(self, look, expected):
        deadline, found = time.monotonic() + 120, None
        while found != expected and time.monotonic() < deadline and self.process.poll() is None:
            time.sleep(0.05)
            with suppress(httpx.TransportError):
                found = look()
        assert found == expected

    def polls(self):
        """For showing that nothing changes."""
        time.sleep(2.5 if REAL else 1)


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """y = x / 2 + 2, and a second signature with two inputs and two outputs."""
    root, folder = tf.Module(), tmp_path_factory.mktemp("saved")
    root.half = tf.Variable(0.5)
    floats, texts = tf.TensorSpec(None, tf.float32, "x"), tf.TensorSpec([None], tf.string, "s")
    plain = tf.function(lambda x: {"y": x * root.half + 2}, autograph=False)
    pair = tf.function(lambda x, s: {"y": x, "n": tf.cast(tf.strings.length(s), tf.float32)}, autograph=False)
    signatures = {
        "serving_default": plain.get_concrete_function(floats),
        "pair": pair.get_concrete_function(floats, texts),
    }
    tf.saved_model.save(root, str(folder), signatures)
    return folder


@pytest.fixture
def unstarted(tmp_path, saved):
    return Server(tmp_path, saved)


@pytest.fixture(scope="session")
def server(tmp_path_factory, saved):
    """Serves version 123 of `m`, labelled stable. Tests that change a model add their own."""
    server = Server(tmp_path_factory.mktemp("server"), saved)
    server.add("m", 123)
    server.configure("m", [123], stable=123)
    server.start()
    with server.process, server.http, server.channel:
        try:
            server.comes_to(lambda: server.states("m"), [(123, "AVAILABLE", "OK")])
            yield server
        finally:
            server.process.terminate()


@pytest.fixture
def http(server):
    return server.http


@pytest.fixture
def embedded_only():
    if REAL:
        pytest.skip("only the embedded server has this limit")
