from functools import partial

import pytest
import tensorflow as tf
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

UP, DOWN = ("AVAILABLE", "OK"), ("END", "OK")
REQUEST = PredictionLog(predict_log={"request": {"inputs": {"x": tf.make_tensor_proto([1.0])}}}).SerializeToString()
FAILING = PredictionLog(predict_log={"request": {}}).SerializeToString()


def test_a_label_moves_only_to_a_loaded_version_and_unlabelled_requests_go_to_the_highest(server):
    states = partial(server.states, "labels")
    for version in (1, "002"):
        server.add("labels", version)
    server.configure("labels", [1], stable=1)
    server.comes_to(states, [(1, *UP)])
    server.configure("labels", [1, 2], stable=2)
    server.polls()
    assert states() == [(1, *UP)]
    server.configure("labels", [1, 2], stable=1)
    server.comes_to(states, [(2, *UP), (1, *UP)])
    assert (server.answering("labels"), server.answering("labels/labels/stable")) == (2, 1)


def test_going_back_to_a_lower_version_unlisting_and_listing_again(server):
    states = partial(server.states, "back")
    for version in (0, 1):
        server.add("back", version)
    server.configure("back", [1])
    server.comes_to(states, [(1, *UP)])
    server.configure("back", [0])
    server.comes_to(states, [(1, *DOWN), (0, *UP)])
    assert server.http.post("/v1/models/back/versions/1:predict", json={"inputs": 1}).status_code == 404
    del server.entries["back"]
    server.write()
    server.comes_to(states, [(1, *DOWN), (0, *DOWN)])
    server.configure("back", [0])
    server.comes_to(states, [(1, *DOWN), (0, *UP)])


def test_a_bad_config_changes_nothing(server):
    server.add("good", 1)
    for wrong in ({"path": "relative"}, {"platform": "other"}):
        server.configure("good", **wrong)
        server.polls()
    server.entries["good"] = server.entries["m"]
    for text in (None, "", "model_config_list {"):
        server.write(text)
        server.polls()
        assert (server.states("good"), server.answering("m/labels/stable")) == ([], 123)
    server.configure("good")
    server.comes_to(partial(server.states, "good"), [(1, *UP)])


@pytest.mark.parametrize(
    ("name", "records", "code"),
    [
        ("empty", [], None),
        ("sound", [REQUEST], None),
        ("unframed", None, "DATA_LOSS"),
        ("many", [REQUEST] * 1001, "INVALID_ARGUMENT"),
        ("unparsable", [b"\xff"], "INVALID_ARGUMENT"),
        ("failing", [FAILING], "INVALID_ARGUMENT"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_newest_folder_is_warmed_up_and_if_that_fails_the_old_version_stays(server, name, records, code):
    states = partial(server.states, name)
    server.add(name, 17)
    folder = server.add(name, "42.partial")
    server.configure(name)
    server.comes_to(states, [(17, *UP)])
    warm_up = folder / "assets.extra/tf_serving_warmup_requests"
    warm_up.parent.mkdir()
    with tf.io.TFRecordWriter(str(warm_up)) as writer:
        for record in records or ():
            writer.write(record)
    if records is None:
        warm_up.write_bytes(b"this is not a TFRecord file")
    folder.rename(folder.with_name("42"))
    server.comes_to(states, [(42, "END", code), (17, *UP)] if code else [(42, *UP), (17, *DOWN)])


def test_a_model_that_cannot_load_stops_a_start(unstarted):
    (unstarted.add("m", 1) / "saved_model.pb").write_bytes(b"")
    unstarted.configure("m")
    unstarted.start()
    try:
        assert unstarted.process.wait(120) > 0
    finally:
        unstarted.process.kill()
    assert "1 servable(s) did not become available" in (unstarted.folder / "log").read_text()


def test_a_new_model_without_files_holds_up_every_later_config_until_it_has_some(server):
    server.add("known", 1)
    server.configure("known", [1], stable=1)
    server.comes_to(partial(server.states, "known"), [(1, *UP)])
    server.configure("unseen")
    server.polls()
    del server.entries["unseen"]
    server.add("known", 2)
    server.configure("known", [1, 2], stable=1)
    server.polls()
    assert server.states("known") == [(1, *UP)]
    server.add("unseen", 1)
    server.comes_to(partial(server.states, "known"), [(2, *UP), (1, *UP)])


def test_a_known_model_with_a_missing_path_stops_all_loading_until_the_config_is_corrected(server):
    for name in ("moved", "bystander"):
        server.add(name, 1)
        server.configure(name)
        server.comes_to(partial(server.states, name), [(1, *UP)])
    server.configure("moved", path="/nowhere")
    server.polls()
    server.add("bystander", 2)
    server.polls()
    assert (server.states("moved"), server.states("bystander")) == ([(1, *UP)], [(1, *UP)])
    server.configure("moved")
    server.comes_to(partial(server.states, "bystander"), [(2, *UP), (1, *DOWN)])
