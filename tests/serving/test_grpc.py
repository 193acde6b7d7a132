import grpc
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from tensorflow_serving.apis.get_model_metadata_pb2 import GetModelMetadataRequest, SignatureDefMap
from tensorflow_serving.apis.get_model_status_pb2 import GetModelStatusRequest, ModelVersionStatus
from tensorflow_serving.apis.model_service_pb2_grpc import ModelServiceStub
from tensorflow_serving.apis.predict_pb2 import PredictRequest
from tensorflow_serving.apis.prediction_service_pb2_grpc import PredictionServiceStub

M, X = {"name": "m"}, tf.make_tensor_proto([[1.0, 2.0], [3.0, 4.0]])


def call(server, request):
    predictions = PredictionServiceStub(server.channel)
    calls = {
        PredictRequest: predictions.Predict,
        GetModelMetadataRequest: predictions.GetModelMetadata,
        GetModelStatusRequest: ModelServiceStub(server.channel).GetModelStatus,
    }
    return calls[type(request)](request, timeout=60, wait_for_ready=True)


@pytest.mark.parametrize("choice", [{}, {"version": {"value": 123}}, {"version_label": "stable"}])
def test_a_prediction_names_the_version_that_made_it(server, choice):
    reply = call(server, PredictRequest(model_spec=M | choice, inputs={"x": X}))
    assert (reply.model_spec.version.value, reply.model_spec.signature_name) == (123, "serving_default")
    assert list(reply.outputs["y"].float_val) == [2.5, 3, 3.5, 4]
    assert tf.make_ndarray(reply.outputs["y"]).shape == (2, 2)


def test_strings_go_in_and_outputs_can_be_chosen(server):
    inputs = {"x": X, "s": tf.make_tensor_proto([b"ab", b"\xff\x00\x00"])}
    reply = call(server, PredictRequest(model_spec=M | {"signature_name": "pair"}, inputs=inputs, output_filter=["n"]))
    assert {name: list(tensor.float_val) for name, tensor in reply.outputs.items()} == {"n": [2, 3]}


def test_status_and_metadata(server):
    (status,) = call(server, GetModelStatusRequest(model_spec=M)).model_version_status
    assert (status.version, status.state, status.status.error_code) == (123, ModelVersionStatus.AVAILABLE, 0)
    request = GetModelMetadataRequest(model_spec=M | {"version_label": "stable"}, metadata_field=["signature_def"])
    reply, signatures = call(server, request), SignatureDefMap()
    assert reply.metadata["signature_def"].Unpack(signatures)
    assert (reply.model_spec.version.value, set(signatures.signature_def["pair"].inputs)) == (123, {"x", "s"})


@pytest.mark.parametrize(
    ("message", "code", "says"),
    [
        (GetModelStatusRequest(), "INVALID_ARGUMENT", ""),
        (GetModelStatusRequest(model_spec={"name": "foo"}), "NOT_FOUND", "Could not find any versions of model"),
        (GetModelStatusRequest(model_spec=M | {"version": {"value": 5}}), "NOT_FOUND", "Could not find version"),
        (GetModelMetadataRequest(model_spec=M), "INVALID_ARGUMENT", ""),
        (GetModelMetadataRequest(model_spec=M, metadata_field=["other"]), "INVALID_ARGUMENT", ""),
        (PredictRequest(), "INVALID_ARGUMENT", ""),
        (PredictRequest(model_spec={"name": "foo"}), "NOT_FOUND", ""),
        (PredictRequest(model_spec=M | {"version_label": "nope"}), "INVALID_ARGUMENT", "Unrecognized"),
        (PredictRequest(model_spec=M | {"signature_name": "nope"}), "FAILED_PRECONDITION", ""),
        (PredictRequest(model_spec=M), "INVALID_ARGUMENT", ""),
        (PredictRequest(model_spec=M, inputs={"a": X, "b": X}), "INVALID_ARGUMENT", "Sent extra"),
        (PredictRequest(model_spec=M, inputs={"a": X, "b": X}), "INVALID_ARGUMENT", "Missing but required"),
        (
            PredictRequest(model_spec=M, inputs={"x": tf.make_tensor_proto("a")}),
            "INVALID_ARGUMENT",
            "to be float but string is provided",
        ),
        (PredictRequest(model_spec=M, inputs={"x": {}}), "INVALID_ARGUMENT", ""),
        (PredictRequest(model_spec=M, inputs={"x": X}, output_filter=["z"]), "INVALID_ARGUMENT", ""),
    ],
)
def test_errors(server, message, code, says):
    with pytest.raises(grpc.RpcError) as caught:
        call(server, message)
    assert (caught.value.code().name, says in caught.value.details()) == (code, True)


@pytest.mark.usefixtures("embedded_only")
@pytest.mark.parametrize(
    ("sizes", "content", "code"), [([10**6, 10**6], 0, "INVALID_ARGUMENT"), ([1], 65 << 20, "RESOURCE_EXHAUSTED")]
)
def test_limits(server, sizes, content, code):
    tensor = {"dtype": X.dtype, "tensor_shape": {"dim": [{"size": s} for s in sizes]}, "tensor_content": bytes(content)}
    with pytest.raises(grpc.RpcError) as caught:
        call(server, PredictRequest(model_spec=M, inputs={"x": tensor}))
    assert caught.value.code().name == code


@given(
    st.sampled_from([1, 1, 1, 0, 7, 20, 21]),
    st.lists(st.integers(-2, 3) | st.just(2**40), max_size=3),
    st.binary(max_size=8),
)
def test_any_tensor_gets_an_answer_or_a_reason(server, dtype, sizes, content):
    tensor = {"dtype": dtype, "tensor_shape": {"dim": [{"size": size} for size in sizes]}, "tensor_content": content}
    try:
        sound = "y" in call(server, PredictRequest(model_spec=M, inputs={"x": tensor})).outputs
    except grpc.RpcError as error:
        sound = error.code().name in ("INVALID_ARGUMENT", "RESOURCE_EXHAUSTED") and error.details()
    assert sound
