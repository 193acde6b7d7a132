import numpy as np
import pytest
import tensorflow as tf
from sklearn.metrics import roc_auc_score
from tensorflow.python.framework import kernels

from freshrank.errors import PermanentError
from freshrank.records.schema import Schema
from freshrank_models.distributed import devices
from freshrank_models.distributed.workers import WorkerGroup
from freshrank_models.inputs.input_pipeline import input_pipeline
from tests.builders import Student, make_spec, shop_rows, write_slice

KINDS = ["wide", "wide_deep", "dcn", "dcn_v2", "ple"]
# The clock that measures waiting, and the checks on shapes, which are in the host's memory anyway.
ON_THE_HOST = {"Timestamp", "Assert"}


def student(folder, kind, mixed):
    network = {} if kind == "wide" else {"embedding_dim": 4, "hidden": [8]}
    spec = make_spec(model={"kind": kind, **network}, train={"mixed_precision": mixed})
    return Student(folder, [write_slice(folder, Schema.of(spec), [shop_rows(4000)])], spec)


def nodes_of(function, *arguments):
    graph = function.get_concrete_function(*arguments).graph.as_graph_def()
    return [*graph.node, *(node for body in graph.library.function for node in body.node_def)]


def runs_on_a_gpu(node):
    """With the very types that it is used with."""

    def allows(constraint):
        used = node.attr[constraint.name]
        return set(used.list.type or [used.type]) - {0} <= set(constraint.allowed_values.list.type)

    found = kernels.get_registered_kernels_for_op(node.op).kernel
    return any(each.device_type in ("GPU", "DEFAULT") and all(map(allows, each.constraint)) for each in found)


@pytest.mark.skipif(not tf.test.is_built_with_cuda(), reason="this build of TensorFlow lists no GPU kernels")
@pytest.mark.parametrize(("kind", "mixed"), [(kind, kind != "wide") for kind in KINDS] + [("wide_deep", False)])
def test_every_op_of_the_step_has_a_gpu_kernel(tmp_path, kind, mixed):
    own = student(tmp_path, kind, mixed)
    trainer = own.trainer
    batches = iter(input_pipeline(trainer.ranker.schema, 1).batches(tmp_path, own.slices, own.table.key_map, 16))
    first = batches.get_next_as_optional()
    nodes = nodes_of(trainer._steps, batches, first)
    trainer.workers = WorkerGroup(size=2)
    nodes += nodes_of(tf.function(trainer._take_steps, autograph=False), batches, first)
    assert {"ResourceApplyAdam", "ResourceScatterUpdate", "Unique", "CollectiveGatherV2"} <= {node.op for node in nodes}
    assert {
        (node.op, str(node.attr.get("T", "")))
        for node in nodes
        if node.op not in ON_THE_HOST and not runs_on_a_gpu(node)
    } == set()
    assert not all(map(runs_on_a_gpu, nodes))
    products = {node.attr["T"].type for node in nodes if node.op == "MatMul"}
    assert (tf.bfloat16.as_datatype_enum in products) == mixed


def test_mixed_precision_learns_as_well_and_is_served_in_float32(tmp_path):
    scored = []
    for mixed in (False, True):
        own = student(tmp_path, "wide_deep", mixed)
        own.learn(32)
        scored.append(own.score(own.slices))
    exact, rounded = scored
    assert roc_auc_score(*rounded[:2]) == pytest.approx(roc_auc_score(*exact[:2]), abs=0.002)
    assert 0 < np.abs(rounded.scores - exact.scores).mean() < 0.01
    assert own.ranker().network.compute_dtype == "float32"


def test_each_worker_takes_its_own_gpu_and_its_part_of_the_cores(monkeypatch):
    taken = []
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind: ["first", "second"])
    monkeypatch.setattr(tf.config, "set_visible_devices", lambda device, kind: taken.append(device))
    monkeypatch.setattr(tf.config.threading, "set_intra_op_parallelism_threads", taken.append)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(16))
    devices.take_share(1, 2)
    assert taken == ["second", 8]
    with pytest.raises(PermanentError, match="is 3, and there are only 2 GPUs"):
        devices.take_share(0, 3)
