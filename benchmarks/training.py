"""Training from gzip records, beside baselines that are handed their arrays in memory."""

import json
import os
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

import numpy as np
import tensorflow as tf

from benchmarks.ours import Ours
from benchmarks.race import Figures, Rounds, per_second, race, with_first_auc
from benchmarks.stock_keras import as_written, keep_freed_memory, stock_auc, stock_model
from benchmarks.workload import BATCH_SIZE, SCHEMA, SPEC, Part, Scale, make_part
from freshrank.evaluation.scoreboard import auc
from freshrank.records.shards import read_sample
from freshrank.spec import Precision, Train
from freshrank_jobs.simulate.reference import VALUES
from freshrank_models.distributed.devices import has_bfloat16
from freshrank_models.export import export
from freshrank_models.training import checkpoint
from freshrank_models.training.passes import Limits, cut_passes

# Names the Python of an environment that has PyTorch. Without it, that contender is left out.
PEER_PYTHON = "PEER_PYTHON"
Contenders = dict[str, Callable[[], Figures]]


def run(folder: Path, scale: Scale) -> Rounds:
    keep_freed_memory()
    train, holdout = make_part(folder, 0, scale.batches(320), 20), make_part(folder, 1, scale.batches(50))
    whole, tiered = (Ours(folder / name, folder, train.slices, holdout.slices) for name in ("whole", "tiered"))
    # A quarter of the rows that the day uses, which is far less than a quarter of the table.
    used = np.unique(np.concatenate([p.rows for p in cut_passes(folder, train.slices, whole.table, whole.limits)]))
    tiered.limits = Limits(len(used) * whole.table.row_bytes // 4)
    exports: Rounds = {}

    def auc_and_exports() -> float:
        exports.update({f"{form} export": _exported(whole, form, holdout) for form in ("float32", "int8")})
        return exports["float32 export"]["auc"][0]

    with _torch(folder, train, holdout) as peer:
        contenders = {
            "freshrank": with_first_auc(whole.learn, auc_and_exports),
            "matrix products only": _products(len(train.rows)),
            "freshrank, a quarter in memory": with_first_auc(tiered.learn, tiered.auc),
            **peer,
            "stock Keras": _keras(train, holdout),
        }
        if has_bfloat16():
            mixed = SPEC.model_copy(update={"train": Train(mixed_precision="auto")})
            rounded = Ours(folder / "bfloat16", folder, train.slices, holdout.slices, spec=mixed)
            contenders["freshrank, bfloat16"] = with_first_auc(rounded.learn, rounded.auc)
        results = race(contenders, scale.rounds)
    best = auc(holdout.labels, holdout.rows["p_click"].to_numpy())
    return results | exports | {"true probabilities": {"auc": [best]}}


def _exported(ours: Ours, precision: Precision, holdout: Part) -> dict[str, list[float]]:
    found, folder = ours.auc(precision), ours.table.folder / precision
    (part,) = holdout.slices
    sample = read_sample(ours.table.folder.parent, part)
    export(checkpoint.load(ours.table.folder, precision), sample, folder)
    return {"auc": [found], "bytes": [sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())]}


def _keras(train: Part, holdout: Part) -> Callable[[], Figures]:
    ids, numbers, labels = (
        a.reshape(-1, BATCH_SIZE, *a.shape[1:]) for a in (train.ids(), train.numbers(), train.labels)
    )
    model, batches = (
        stock_model(train),
        as_written(tf.data.Dataset.from_tensor_slices(((ids, numbers), labels)).prefetch(2)),
    )

    def learn() -> Figures:
        return {"speed": per_second(labels.size, lambda: model.fit(batches, shuffle=False, verbose=0))}

    return with_first_auc(learn, lambda: stock_auc(model, holdout))


def _products(rows: int) -> Callable[[], Figures]:
    """Each layer's product forwards and its two backwards, and nothing else: what the machine allows."""
    widths = [SCHEMA.fields * SPEC.model.embedding_dim + SCHEMA.numbers, *SPEC.model.hidden, 1]
    kernels, inputs = [tf.random.normal(shape) for shape in pairwise(widths)], tf.random.normal([BATCH_SIZE, widths[0]])

    def products(values: tf.Tensor, kernels: list[tf.Tensor]) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            tape.watch([values, kernels])
            output = values
            for kernel in kernels:
                output @= kernel
        return list(tape.gradient(output, [values, *kernels], output))

    step = tf.function(products, autograph=False)
    step(inputs, kernels)

    def steps() -> None:
        for _ in range(rows // BATCH_SIZE):
            last = step(inputs, kernels)
        last[0].numpy()

    return lambda: {"speed": per_second(rows, steps)}


@contextmanager
def _torch(folder: Path, train: Part, holdout: Part) -> Iterator[Contenders]:
    if PEER_PYTHON not in os.environ:
        yield {}
        return
    starts, logs = np.cumsum([0, *VALUES.values()]), np.log1p(train.numbers())
    np.savez(
        folder / "peer.npz",
        shape=[starts[-1], BATCH_SIZE, SPEC.model.embedding_dim, *SPEC.model.hidden],
        ids=train.ids() + starts[:-1],
        numbers=(logs - logs.mean(0)) / logs.std(0),
        labels=train.labels,
        holdout_ids=holdout.ids() + starts[:-1],
        holdout_numbers=(np.log1p(holdout.numbers()) - logs.mean(0)) / logs.std(0),
    )
    command = [os.environ[PEER_PYTHON], "-I", str(Path(__file__).with_name("peer_torch.py")), str(folder / "peer.npz")]
    # The same favour from the allocator as `keep_freed_memory` does the others.
    allocator = {"MALLOC_TRIM_THRESHOLD_": str(2**31 - 1), "MALLOC_MMAP_MAX_": "0"}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ | allocator) as peer:
        scores: list[float] = []

        def learn() -> Figures:
            assert peer.stdin and peer.stdout  # noqa: PT018
            peer.stdin.write(b"\n")
            peer.stdin.flush()
            answer = json.loads(peer.stdout.readline())
            scores[:] = answer["scores"]
            return {"speed": len(train.rows) / answer["seconds"]}

        yield {"PyTorch, one sparse table": with_first_auc(learn, lambda: auc(holdout.labels, np.array(scores)))}
