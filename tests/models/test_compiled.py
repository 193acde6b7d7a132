"""The step that accelerators take, run here by XLA's CPU back end."""

import re
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf

from freshrank.records.schema import Schema, segment_column
from freshrank_jobs.training.importance import _as_block
from freshrank_models.embedding.lookup import Lookup
from freshrank_models.inputs.batch import Buckets, TrainingBatch
from freshrank_models.inputs.pipeline import input_pipeline
from freshrank_models.inputs.records import Block
from freshrank_models.training.step import Step
from freshrank_models.training.trainer import FINAL_RATE_SCALE
from tests.builders import Student, make_spec, shop_rows, with_column, with_history, write_slice

KINDS = ["wide", "wide_deep", "dcn", "dcn_v2", "ple"]


def spec_of(kind, **sections):
    return make_spec(model={"kind": kind} | ({} if kind == "wide" else {"embedding_dim": 4, "hidden": [8]}), **sections)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_over_200_steps_and_several_passes_it_learns_what_the_plain_step_does(tmp_path, monkeypatch, kind):
    monkeypatch.setattr("freshrank_models.training.passes.FIRST_PASS_SAMPLES", 1)
    features = make_spec().features.model_dump() | {"sequences": {"read": {"of": "item", "length": 3}}}
    spec = spec_of(kind, features=features)
    sizes = [50, 1000, 5400]
    slices = [
        write_slice(tmp_path, Schema.of(spec), [with_history(shop_rows(n, seed=n))], index=at)
        for at, n in enumerate(sizes)
    ]
    plain, compiled = Student(tmp_path, slices, spec), Student(tmp_path, slices, spec, compiled=True)
    expected, done = plain.learn(32), compiled.learn(32)
    assert (done.rows, done.steps, done.passes) == (6450, 203, 3)
    assert done.loss == pytest.approx(expected.loss, rel=1e-5)
    np.testing.assert_allclose(compiled.rows(), plain.rows(), rtol=1e-4, atol=1e-4)
    assert 1 <= compiled.trainer.steps(32).program.experimental_get_tracing_count() <= 2


@pytest.mark.parametrize(("batch_size", "keep_negatives", "steps"), [(4096, 1, 5), (16_384, 1, 2), (16_384, 0.3, 2)])
def test_steps_of_whole_records_learn_what_the_plain_step_does(tmp_path, batch_size, keep_negatives, steps):
    features = make_spec().features.model_dump() | {"sequences": {"read": {"of": "item", "length": 3}}}
    spec = spec_of("wide_deep", features=features, table={"max_rows": 150}, train={"keep_negatives": keep_negatives})
    slices = [write_slice(tmp_path, Schema.of(spec), [with_history(shop_rows(4 * 4096 + 70))])]
    plain, compiled = Student(tmp_path, slices, spec), Student(tmp_path, slices, spec, compiled=True)
    done, key_map = compiled.learn(batch_size), plain.table.key_map
    # The plain step is given the same rows: the sampled ones of so many records.
    blocks = map(_as_block, input_pipeline(Schema.of(spec), keep_negatives).batches(tmp_path, slices, key_map))
    groups = iter(lambda: list(islice(blocks, batch_size // 4096)), [])
    batches = [Block(*(tf.concat(parts, 0) for parts in zip(*group, strict=True))).as_batch() for group in groups]
    plain.trainer.load(plain.rows())
    plain.trainer.optimizer.rate_scale.assign(FINAL_RATE_SCALE)
    loss = sum(
        Step(plain.trainer.ranker, plain.trainer.optimizer, Lookup()).take(TrainingBatch.of(batch)) for batch in batches
    )
    assert (done.rows, done.steps) == (sum(len(batch.weights) for batch in batches), steps)
    assert done.summed_loss == pytest.approx(float(loss), rel=1e-5)
    np.testing.assert_allclose(compiled.rows(), plain.trainer.unload(), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("features", [{"numeric": ["price"]}, {"multi": {"tags": {}}}])
def test_a_model_of_numbers_alone_or_of_lists_alone_compiles(tmp_path, features):
    spec = make_spec(features=features)
    slices = [write_slice(tmp_path, Schema.of(spec), [shop_rows(100)])]
    plain, compiled = Student(tmp_path, slices, spec), Student(tmp_path, slices, spec, compiled=True)
    assert compiled.learn(32).loss == pytest.approx(plain.learn(32).loss, rel=1e-5)


@pytest.mark.parametrize("compiled", [False, True])
def test_rows_whose_label_is_unknown_teach_nothing(tmp_path, compiled):
    spec, rows = spec_of("wide_deep"), with_column(shop_rows(200), "_label_click", [None] * 200)
    student = Student(tmp_path, [write_slice(tmp_path, Schema.of(spec), [rows])], spec, compiled=compiled)
    before = student.score(student.slices).scores
    assert student.learn(32).loss == 0
    np.testing.assert_array_equal(student.score(student.slices).scores, before)


def test_the_program_has_fixed_shapes_and_never_calls_the_host(tmp_path):
    spec = spec_of("wide_deep", train={"mixed_precision": True})
    student = Student(tmp_path, [write_slice(tmp_path, Schema.of(spec), [shop_rows(100)])], spec, compiled=True)
    student.trainer.load(student.rows())
    steps = student.trainer.steps(65_536)
    (stack,) = input_pipeline(Schema.of(spec)).stacks(tmp_path, student.slices, steps.height)
    ((launch, _),) = steps.launches(stack)
    text = steps.program.experimental_get_compiler_ir(launch, steps.searchable(student.table.key_map))(
        stage="stablehlo"
    )
    ops = set(re.findall(r"stablehlo\.(\w+)", text))
    assert {"gather", "scatter"} <= ops
    assert not ops & {"send", "recv", "infeed", "outfeed", "custom_call", "while", "set_dimension_size"}
    assert "tensor<?" not in text
    assert "xbf16>" in text


def test_the_number_of_segment_values_does_not_change_the_shapes(tmp_path):
    spec = spec_of("wide")
    tables = [shop_rows(100).append_column(segment_column(0), pa.array(np.arange(100) % n).cast("str")) for n in (3, 7)]
    slices = [write_slice(tmp_path, Schema.of(spec), tables)]
    steps = Student(tmp_path, slices, spec, compiled=True).trainer.steps(4096)
    launches = [steps.launches(stack) for stack in input_pipeline(Schema.of(spec)).stacks(tmp_path, slices, 1)]
    first, second = ([array.shape for array in launch.records] for ((launch, _),) in launches)
    assert first == second


def test_lists_that_grow_a_thousandfold_take_at_most_eight_shapes():
    buckets = Buckets()
    wanted = [(500 + items // 3, items) for items in range(1000, 1_000_000, 7)]
    given = [buckets.fitting(sizes) for sizes in wanted]
    assert (np.array(given) >= wanted).all()
    assert len(set(given)) <= 8
    assert buckets.fitting(wanted[0]) == given[0]
