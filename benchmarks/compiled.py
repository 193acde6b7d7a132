"""How closely the compiled step follows the plain one, for each network, over 200 steps of the reference workload.

A difference in the last bit can tip a ReLU, and then feeds itself. So the steps are compared in two ways: in lockstep,
where each starts from the plain step's state, and running free, beside a plain run whose start is off by one rounding.
"""

from functools import partial
from pathlib import Path

import numpy as np
import tensorflow as tf

from benchmarks.ours import Ours
from benchmarks.race import Figures, Rounds, race
from benchmarks.workload import BATCH_SIZE, SCHEMA, SPEC, Part, Scale, make_part
from freshrank.spec import Model
from freshrank_models.embedding.table import Rows
from freshrank_models.inputs.batch import TrainingBatch
from freshrank_models.inputs.pipeline import input_pipeline
from freshrank_models.training.checkpoint import restore
from freshrank_models.training.step import CompiledSteps, Step
from freshrank_models.training.trainer import Trainer

KINDS = ("wide", "wide_deep", "dcn", "dcn_v2", "ple")


def run(folder: Path, scale: Scale) -> Rounds:
    train = make_part(folder, 0, scale.batches(200), 10)
    return race({kind: partial(_compared, folder, train, kind) for kind in KINDS}, 1)


def _compared(folder: Path, train: Part, kind: str) -> Figures:
    spec = SPEC.model_copy(update={"model": Model.model_validate({"kind": kind})})
    plain, nudged, locked, free = (
        Ours(folder / f"{kind}-{at}", folder, train.slices, [], spec=spec) for at in range(4)
    )
    start = plain.table.read(np.arange(plain.table.key_map.rows))
    for model in (plain, nudged, locked, free):
        model.trainer.compiled = model in (locked, free)
        model.trainer.load(Rows(np.nextafter(start.values, 1), start.accumulators) if model is nudged else start)
    take_plain, take_nudged = (_plain_step(model.trainer) for model in (plain, nudged))
    in_lockstep, running_free = locked.trainer.steps, free.trainer.steps
    assert isinstance(in_lockstep, CompiledSteps)
    assert isinstance(running_free, CompiledSteps)
    losses, row_errors = [], []
    for batch in input_pipeline(SCHEMA, 1).batches(folder, train.slices, plain.table.key_map, BATCH_SIZE):
        own, fixed, rows = TrainingBatch.of(batch), in_lockstep.fixed(batch, BATCH_SIZE), batch.inputs.rows
        _copy_state(plain.trainer, locked.trainer, rows)
        losses.append(
            [take_plain(own), in_lockstep.program(fixed)[1], running_free.program(fixed)[1], take_nudged(own)]
        )
        ours, theirs = (tf.gather(model.trainer.ranker.table.values, rows) for model in (locked, plain))
        row_errors.append(np.abs(ours - theirs).max(1))
    expected, *others = np.array(losses, float).T
    figures = {
        "loss_error": np.abs(others[0] / expected - 1).max(),
        "rows_off_by_1e-6": (np.concatenate(row_errors) > 1e-6).mean(),
        "compilations": running_free.program.experimental_get_tracing_count(),
    }
    learnt = plain.trainer.unload().values
    for name, model, own in (("free", free, others[1]), ("nudged", nudged, others[2])):
        apart = np.linalg.norm(model.trainer.unload().values - learnt) / np.linalg.norm(learnt - start.values)
        figures |= {f"{name}_loss_error": abs(own.sum() / expected.sum() - 1), f"{name}_table_error": apart}
    return {name: float(value) for name, value in figures.items()}


def _plain_step(trainer: Trainer) -> "tf.types.experimental.PolymorphicFunction":
    return tf.function(Step(trainer.ranker, trainer.optimizer, True).take, autograph=False, reduce_retracing=True)


def _copy_state(source: Trainer, target: Trainer, rows: tf.Tensor) -> None:
    restore(target.ranker.weights, source.ranker.weights)
    restore(target.optimizer.adam_state, source.optimizer.adam_state)
    for theirs, ours in zip(
        *((t.ranker.table.values, t.optimizer.accumulators) for t in (source, target)), strict=True
    ):
        ours.scatter_update(tf.IndexedSlices(tf.gather(theirs, rows), rows))
