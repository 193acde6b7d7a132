import gzip
import json
import math

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

M = "/v1/models/m"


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


def test_floats_come_back_exactly_and_a_body_may_be_gzipped(http):
    values = [9000000, 999999, 0.00003, 555557.5, math.inf, -math.inf, math.nan]
    body = gzip.compress(json.dumps({"signature_name": "pair", "inputs": {"x": values, "s": [""]}}).encode())
    reply = http.post(f"{M}:predict", content=body, headers={"Content-Encoding": "gzip"})
    assert reply.headers["content-type"] == "application/json"
    assert reply.json()["outputs"]["y"] == pytest.approx(values, rel=0, abs=0, nan_ok=True)


@pytest.mark.usefixtures("embedded_only")
@pytest.mark.parametrize(
    ("body", "encoding", "status", "says"),
    [
        (lambda: b" " * (64 << 20) + b"{}", "identity", 429, "over 64 MiB"),
        (lambda: gzip.compress(b" " * (65 << 20), 1), "gzip", 429, "over 64 MiB"),
        (lambda: b"{}", "gzip", 400, "not gzip"),
        (lambda: b'{"inputs": ' + b"[" * 33 + b"1" + b"]" * 33 + b"}", "identity", 400, "more than 32 deep"),
        (lambda: b"[" * 100_000, "identity", 400, "more than 32 deep"),
    ],
)
def test_limits(http, body, encoding, status, says):
    reply = http.post(f"{M}:predict", content=body(), headers={"Content-Encoding": encoding})
    assert (reply.status_code, says in reply.json()["error"]) == (status, True)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "YQ==", "pair", "\ud800"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["x", "s", "b64"]), inner),
    max_leaves=6,
)


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.sampled_from(["inputs", "instances"]), VALUES, st.sampled_from(["", "pair"]), st.sampled_from([None, None, -1])
)
def test_any_request_gets_an_answer_or_a_reason(http, key, value, signature, end):
    reply = http.post(f"{M}:predict", content=json.dumps({key: value, "signature_name": signature})[:end])
    assert (reply.status_code, *reply.json()) in {(200, "outputs"), (200, "predictions"), (400, "error")}


def test_predictions_are_counted_and_timed_for_prometheus(http):
    def value(name, **labels):
        families = text_string_to_metric_families(http.get("/monitoring/prometheus/metrics").text)
        samples = (each for family in families for each in family.samples if each.name == f":tensorflow:serving:{name}")
        return sum(each.value for each in samples if each.labels.items() >= (labels | {"model_name": "m"}).items())

    def figures():
        counts = [value("request_count", status=status) for status in ("OK", "INVALID_ARGUMENT")]
        return [*counts, value("request_latency_count", entrypoint="REST")]

    before = figures()
    for inputs in (1, 2, "text"):
        http.post("/v1/models/m:predict", json={"inputs": inputs})
    assert [now - then for now, then in zip(figures(), before, strict=True)] == [2, 1, 2]
