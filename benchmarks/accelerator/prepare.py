"""Exports the step that a GPU trains with as StableHLO, with records of the reference workload to run it on."""

import argparse
import re
import tempfile
import time
from collections import deque
from pathlib import Path

import numpy as np
import tensorflow as tf

from benchmarks.accelerator.bundle import MOST_BYTES, Arrays, Case, Workload, all_keys, starting_table
from benchmarks.workload import SCHEMA, SPEC, make_part
from freshrank.lifecycle.plan import LARGEST_ON_A_CPU, LARGEST_ON_AN_ACCELERATOR
from freshrank.records.key_counts import merge_counts
from freshrank.records.packing import RECORD_ROWS
from freshrank.records.shards import key_counts
from freshrank.spec import Train
from freshrank_jobs.simulate.reference import VALUES
from freshrank_models.embedding.lookup import Lookup
from freshrank_models.embedding.table import KeyMap, Rows
from freshrank_models.inputs.batch import Batch, TrainingBatch, padded
from freshrank_models.inputs.pipeline import input_pipeline
from freshrank_models.inputs.records import Stored
from freshrank_models.training.compiled_steps import CompiledSteps, Launch
from freshrank_models.training.starts import untrained
from freshrank_models.training.step import STEPS_BETWEEN_CHECKS, Step, dense_rate
from freshrank_models.training.trainer import Trainer

LAUNCHES, CHECKED_STEPS, CHECKED_ROWS, TIMES_READ = 3, 8, 20_000, 16
LAUNCH_ARRAYS = [*Stored._fields, *Launch._fields[1:]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[LARGEST_ON_A_CPU, LARGEST_ON_AN_ACCELERATOR])
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    for earlier in given.folder.glob("case-*.json.gz"):
        earlier.unlink()
    for size in given.batch_sizes:
        with tempfile.TemporaryDirectory(prefix="freshrank-bench-") as scratch, tf.device("CPU"):
            _prepare(given.folder, Path(scratch), size)
    if (size := sum(path.stat().st_size for path in given.folder.iterdir())) > MOST_BYTES:
        raise SystemExit(f"{given.folder} has {size:,} bytes, and may have {MOST_BYTES:,}. Take smaller batches.")
    print(f"{given.folder} is ready, with {size:,} bytes.")


def _prepare(folder: Path, scratch: Path, size: int) -> None:
    part = make_part(scratch, 0, LAUNCHES * STEPS_BETWEEN_CHECKS * min(size, RECORD_ROWS))
    occurring = merge_counts(key_counts(scratch, part.slices)).keys
    key_map, pipeline = KeyMap(SCHEMA.fields, all_keys(occurring, sum(VALUES.values()))), input_pipeline(SCHEMA, 1)
    for precision in ("bfloat16", "float32"):
        trainer = untrained(
            part.slices, SPEC.model_copy(update={"train": Train(mixed_precision=precision != "float32")})
        )
        table, trainer.compiled = starting_table(key_map.rows, trainer.optimizer.initial_accumulators), True
        trainer.load(Rows(*table.values()))
        steps = trainer.steps(size)
        assert isinstance(steps, CompiledSteps)
        repeated, started = iter(pipeline.stacks(scratch, part.slices * TIMES_READ, steps.height)), time.process_time()
        deque((steps.launches(stack) for stack in repeated), maxlen=0)
        fed = TIMES_READ * len(part.rows) / (time.process_time() - started)
        # The stack with the most keys comes first, so that all fit one shape.
        stacks, steps = list(pipeline.stacks(scratch, part.slices, steps.height)), CompiledSteps(steps.step, size)
        steps.launches(max(stacks, key=lambda stack: stack.keys.shape[1]))
        launches = [launch for stack in stacks for launch, _ in steps.launches(stack)]
        exported = _exported(trainer, steps, launches[0], steps.searchable(key_map))
        Case(size, precision, *exported, key_map.rows, fed).write(folder)
    stacked = dict(zip(LAUNCH_ARRAYS, map(np.stack, zip(*map(tf.nest.flatten, launches), strict=True)), strict=True))
    batches = list(pipeline.batches(scratch, part.slices, key_map, size))
    start = {name: variable.numpy() for name, variable in _named_state(trainer).items() if name not in table}
    start["initial_accumulators"] = trainer.optimizer.initial_accumulators
    train = trainer.optimizer.train
    start |= {"rate": dense_rate(train.learning_rate, float(size)), "table_rate": train.embedding_rate}
    start |= {"wide_gain": trainer.ranker.wide_gain, "keys": occurring, "unsound": np.float32(0)}
    Workload(stacked, _for_the_peer(batches, size), start, _on_the_cpu(trainer, batches[:CHECKED_STEPS])).write(
        folder, size
    )


def _for_the_peer(batches: list[Batch], size: int) -> Arrays:
    most = max(len(batch.inputs.rows) for batch in batches)
    fixed = (padded(TrainingBatch.of(batch), size, most, 0) for batch in batches)
    columns = zip(
        *((b.inputs.rows, b.inputs.singles, b.inputs.numbers, b.labels, b.weights) for b in fixed), strict=True
    )
    return dict(zip(("rows", "singles", "numbers", "labels", "weights"), map(np.stack, columns), strict=True))


def _named_state(trainer: Trainer) -> dict[str, tf.Variable]:
    ranker, optimizer = trainer.ranker, trainer.optimizer
    return {
        "table": ranker.table.values,
        "accumulators": optimizer.accumulators,
        "mean": ranker.mean,
        "deviation": ranker.deviation,
        "rate_scale": optimizer.rate_scale,
        **{f"weight{at}": variable for at, variable in enumerate(optimizer.weights.values())},
        **{f"adam{at}": variable for at, variable in enumerate(optimizer.adam_state.values())},
    }


def _exported(
    trainer: Trainer, steps: CompiledSteps, launch: Launch, keys: tf.Tensor
) -> tuple[str, list[str], list[str], list[str]]:
    """Return the program, and the names of the arrays and the variables that it takes, and of those that it returns."""
    # An empty array is compiled in as a constant.
    arrays = [name for name, array in zip(LAUNCH_ARRAYS, tf.nest.flatten(launch), strict=True) if 0 not in array.shape]
    names = {
        id(variable.handle): name for name, variable in (_named_state(trainer) | {"unsound": steps.unsound}).items()
    }
    state = [names[id(handle)] for handle in steps.program.get_concrete_function(launch, keys).captured_inputs]
    text = steps.program.experimental_get_compiler_ir(launch, keys)(stage="stablehlo")
    # Each updated variable's output is declared to reuse its argument's buffer.
    updated = [state[int(number) - len(arrays) - 1] for number in re.findall(r"parameter_number = (\d+)", text)]
    # A GPU plugin is handed pure StableHLO, which has no copy. Converting to the same type does as well.
    return text.replace("mhlo.copy", "stablehlo.convert"), arrays, state, updated


def _on_the_cpu(trainer: Trainer, batches: list[Batch]) -> dict[str, np.ndarray]:
    """Learn the batches with the uncompiled step, which pads nothing.

    The table is noted after the first step. Later, rounding has tipped some ReLUs, and the difference feeds itself.
    """
    step, table = Step(trainer.ranker, trainer.optimizer, Lookup()), trainer.ranker.table.values
    used = batches[0].inputs.rows.numpy()
    # With the last row, which the padding must leave as it is.
    rows = np.append(used[:: max(len(used) // CHECKED_ROWS, 1)], len(table.numpy()) - 1)
    losses, values = zip(*((step.take(TrainingBatch.of(b)), tf.gather(table, rows)) for b in batches), strict=True)
    return {"losses": np.array(losses), "rows": rows, "values": values[0].numpy()}


if __name__ == "__main__":
    main()
