import shutil
import sys
from pathlib import Path

import farmhash
import numpy as np
import pytest
import tensorflow as tf
from sklearn.metrics import roc_auc_score
from tensorflow.python.framework import kernels

from freshrank.errors import PermanentError
from freshrank.records.schema import Schema
from freshrank.spec import Train
from freshrank_models.distributed import devices
from freshrank_models.embedding.lookup import Lookup
from freshrank_models.inputs.pipeline import input_pipeline
from freshrank_models.training.step import PlainSteps, Step
from tests.builders import Student, make_spec, shop_rows, write_slice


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
@pytest.mark.parametrize("mixed", [False, True])
def test_every_op_of_the_step_that_custom_networks_take_has_a_gpu_kernel(tmp_path, mixed):
    own = student(tmp_path, "wide_deep", mixed)
    trainer = own.trainer
    batches = iter(input_pipeline(trainer.ranker.schema, 1).batches(tmp_path, own.slices, own.table.key_map, 16))
    steps = PlainSteps(Step(trainer.ranker, trainer.optimizer, Lookup(by_product=False)))
    nodes = nodes_of(steps.loop, batches, batches.get_next_as_optional())
    ops = {node.op for node in nodes}
    assert {"ResourceApplyAdam", "ResourceScatterUpdate"} <= ops
    assert not ops & {"Where", "SparseTensorDenseMatMul"}  # Both make the device wait for the host.
    assert {node.op for node in nodes if not runs_on_a_gpu(node)} == {"Timestamp"}
    products = {node.attr["T"].type for node in nodes if node.op == "MatMul"}
    assert (tf.bfloat16.as_datatype_enum in products) == mixed


@pytest.mark.skipif(sys.platform != "linux", reason="pip has CUDA for Linux only")
def test_cusolver_is_loaded_from_pips_folder_before_gpus_are_looked_for(tmp_path, monkeypatch):
    (library := tmp_path / "nvidia/cusolver/lib/libcusolver.so.11").parent.mkdir(parents=True)
    shutil.copy(farmhash.__file__, library)  # Any shared library will do.
    monkeypatch.syspath_prepend(tmp_path)

    def probe(_):
        return ["a GPU"] if str(library) in Path("/proc/self/maps").read_text() else []

    monkeypatch.setattr(tf.config, "list_physical_devices", probe)
    assert devices.find_gpus(required=True) == ["a GPU"]


@pytest.mark.parametrize(
    ("flags", "capability", "computes_in"),
    [
        ("avx2 avx512f", None, "float32"),
        ("avx512f avx512_bf16", None, "bfloat16"),
        ("amx_bf16", None, "bfloat16"),
        ("amx_bf16", (7, 5), "float32"),
        ("avx2", (9, 0), "bfloat16"),
    ],
)
def test_the_default_is_bfloat16_where_the_training_device_has_it(
    tmp_path, monkeypatch, flags, capability, computes_in
):
    (tmp_path / "cpuinfo").write_text(f"flags\t: fpu {flags}\n")
    monkeypatch.setattr(devices, "CPU_INFO", tmp_path / "cpuinfo")
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda _: ["a GPU"] if capability else [])
    monkeypatch.setattr(tf.config.experimental, "get_device_details", lambda _: {"compute_capability": capability})
    assert student(tmp_path, "wide_deep", Train().mixed_precision).trainer.ranker.network.compute_dtype == computes_in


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
    monkeypatch.setattr(tf.config.threading, "set_inter_op_parallelism_threads", taken.append)
    monkeypatch.setattr(tf.config.threading, "get_inter_op_parallelism_threads", lambda: 0)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(16))
    devices.take_share(1, 2)
    assert taken == ["second", 8]
    with pytest.raises(PermanentError, match="is 3, and there are only 2 GPUs"):
        devices.take_share(0, 3)
