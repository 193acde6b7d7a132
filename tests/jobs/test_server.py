"""The embedded server against TensorFlow Serving's documented behaviour, with a model of y = x / 2 + 2."""

import json
import shutil

import pytest
import tensorflow as tf
from fastapi.testclient import TestClient
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

from freshrank_jobs.server.errors import ServingError
from freshrank_jobs.server.manager import Manager
from freshrank_jobs.server.rest import create_app

M = "/v1/models/m"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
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


class Server:
    def __init__(self, folder, saved, versions, config):
        self.folder, self.saved = folder, saved
        for version in versions:
            self.add(version)
        self.write(config)
        self.manager = Manager(folder / "config")
        self.http = TestClient(create_app(self.manager))

    def add(self, version):
        return shutil.copytree(self.saved, self.folder / "m" / str(version))

    def write(self, extra):
        entry = f'config {{ name: "m" base_path: "{self.folder}/m" model_platform: "tensorflow" {extra} }}'
        (self.folder / "config").write_text(f"model_config_list {{ {entry} }}")

    def states(self):
        self.manager.poll()
        entries = self.http.get(M).json()["model_version_status"]
        return [(int(entry["version"]), entry["state"], entry["status"]["error_code"]) for entry in entries]

    def answering(self, suffix=""):
        self.manager.poll()
        return int(self.http.get(f"{M}{suffix}/metadata").json()["model_spec"]["version"])


def serving(*versions, stable):
    listed = " ".join(f"versions: {version}" for version in versions)
    return f'model_version_policy {{ specific {{ {listed} }} }} version_labels {{ key: "stable" value: {stable} }}'


@pytest.fixture(scope="module")
def http(tmp_path_factory, saved):
    return Server(tmp_path_factory.mktemp("server"), saved, [123], serving(123, stable=123)).http


@pytest.mark.parametrize(
    ("route", "body", "reply"),
    [
        ("", {"instances": [[1, 2], [3, 4]]}, {"predictions": [[2.5, 3.0], [3.5, 4.0]]}),
        ("/versions/123", {"instances": [1, 2.0]}, {"predictions": [2.5, 3.0]}),
        ("/labels/stable", {"instances": [{"x": 1}]}, {"predictions": [2.5]}),
        ("", {"inputs": [3, 4], "signature_name": "serving_default"}, {"outputs": [3.5, 4.0]}),
        ("", {"inputs": {"x": [1.79e308, 10**400], "extra": 1}}, {"outputs": [float("inf")] * 2}),
        ("", {"signature_name": "pair", "instances": [{"x": 0.1, "s": "é"}]}, {"predictions": [{"y": 0.1, "n": 2}]}),
        (
            "",
            {"signature_name": "pair", "inputs": {"x": [1], "s": [{"b64": "YWJj"}]}},
            {"outputs": {"y": [1], "n": [3]}},
        ),
    ],
)
def test_predictions(http, route, body, reply):
    assert http.post(f"{M}{route}:predict", content=json.dumps(body)).json() == reply


@pytest.mark.parametrize(
    ("request_line", "body", "status", "message"),
    [
        ("GET /v1/foo", "", 400, "Malformed request"),
        (f"GET {M}:predict", "", 400, "Malformed request"),
        (f"POST {M}/metadata", "", 400, "Malformed request"),
        (f"GET {M}/versions/abc", "", 400, "Malformed request"),
        (f"GET {M}/versions/123/labels/stable", "", 400, "Malformed request"),
        ("GET /v1/models", "", 400, "Missing model name"),
        (f"GET {M}/versions/{2**64 - 1}", "", 400, "Failed to convert version"),
        (f"GET {M}/versions/5", "", 404, "Could not find version"),
        ("POST /v1/models/foo:predict", '{"inputs": 1}', 404, "Latest(foo)"),
        (f"POST {M}/versions/50:predict", '{"inputs": 1}', 404, "Specific(m, 50)"),
        (f"POST {M}/labels/nope:predict", '{"inputs": "x"}', 400, "Unrecognized servable version label"),
        *(
            (f"POST {M}:predict", body, 400, message)
            for body, message in {
                "": "The document is empty",
                "instances": "JSON Parse error: Invalid value",
                '{"instances": ["1"]}': "not of expected type: float",
                '{"instances": [null]}': "not of expected type: float",
                '{"instances": [true]}': "not of expected type: float",
                '{"inputs": 1, "signature_name": 1}': "must be a string value",
                '{"inputs": 1, "signature_name": "nope"}': "not found in signature def",
                '{"inputs": 1, "instances": [1]}': "Not formatted correctly",
                "{}": "Missing 'inputs' or 'instances' key",
                '{"instances": []}': "No values in",
                '{"instances": [[1, 2], [1, 2, 3]]}': "Expecting tensor size",
                '{"instances": [1, [1]]}': "Expecting shape",
                '{"instances": [{"x": 1}, [1]]}': "Expecting object but got list",
                '{"instances": [[1], {"x": 1}]}': "Expecting value/list but got object",
                '{"instances": [{"x": 1, "z": 1}]}': "does not have named input",
                '{"signature_name": "pair", "instances": [{"x": 1}]}': "keys must be equal to",
                '{"signature_name": "pair", "inputs": {"x": [1]}}': "Missing named input",
                '{"signature_name": "pair", "inputs": {"x": [1], "s": [7]}}': "not of expected type: string",
            }.items()
        ),
    ],
)
def test_errors(http, request_line, body, status, message):
    reply = http.request(*request_line.split(), content=body)
    assert reply.status_code == status
    assert message in reply.json()["error"]


def test_status_ignores_labels_and_metadata_describes_the_signature(http):
    status = {"version": "123", "state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}}
    for route in ("", "/versions/123", "/labels/unknown"):
        assert http.get(M + route).json() == {"model_version_status": [status]}
    metadata = http.get(f"{M}/labels/stable/metadata").json()
    assert metadata["model_spec"] == {"name": "m", "signature_name": "", "version": "123"}
    text = metadata["metadata"]["signature_def"]["signature_def"]["pair"]["inputs"]["s"]
    assert text["dtype"] == "DT_STRING"
    assert text["tensor_shape"] == {"dim": [{"size": "-1", "name": ""}], "unknown_rank": False}


def test_a_label_moves_only_to_a_loaded_version_and_unlabelled_requests_go_to_the_highest(tmp_path, saved):
    server = Server(tmp_path, saved, [1, 2], serving(1, stable=1))
    server.write(serving(1, 2, stable=2))
    assert server.states() == [(1, "AVAILABLE", "OK")]
    server.write(serving(1, 2, stable=1))
    assert (server.answering(), server.answering("/labels/stable")) == (2, 1)
    server.write(serving(2, stable=2))
    assert server.states() == [(2, "AVAILABLE", "OK"), (1, "END", "OK")]
    (tmp_path / "config").write_text("")
    assert server.answering("/labels/stable") == 2


@pytest.mark.parametrize(("framed", "code"), [(False, "DATA_LOSS"), (True, "INVALID_ARGUMENT")])
def test_a_failed_warm_up_fails_the_load_leaves_the_old_version_and_stops_a_restart(tmp_path, saved, framed, code):
    server = Server(tmp_path, saved, ["017", "42.partial"], "")
    warm_up = server.add(42) / "assets.extra/tf_serving_warmup_requests"
    warm_up.parent.mkdir()
    warm_up.write_bytes(b"this is not a TFRecord file")
    if framed:
        with tf.io.TFRecordWriter(str(warm_up)) as writer:
            writer.write(PredictionLog().SerializeToString())
    assert server.states() == [(42, "END", code), (17, "AVAILABLE", "OK")]
    with pytest.raises(ServingError, match=r"1 servable\(s\) did not become available"):
        Manager(tmp_path / "config")
    warm_up.unlink()
    assert server.states()[0] == (42, "END", code)
