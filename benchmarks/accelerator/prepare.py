"""Exports the step that a GPU trains with as StableHLO, with batches of the reference workload to run it on."""

import argparse
import re
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import tensorflow as tf

from benchmarks.accelerator.bundle import MOST_BYTES, Case, Workload, starting_table
from benchmarks.ours import Ours
from benchmarks.workload import SCHEMA, SPEC, make_part
from freshrank.lifecycle.plan import LARGEST_ON_A_CPU, LARGEST_ON_AN_ACCELERATOR
from freshrank.spec import Train
from freshrank_models.embedding.table import Rows
from freshrank_models.inputs.batch import Batch, Inputs, TrainingBatch
from freshrank_models.inputs.pipeline import input_pipeline
from freshrank_models.training.step import CompiledSteps, Step, dense_rate
from freshrank_models.training.trainer import Trainer

STEPS, CHECKED_ROWS, TIMES_READ = 8, 20_000, 8
BATCH_ARRAYS = [*Inputs._fields, *TrainingBatch._fields[1:]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[LARGEST_ON_A_CPU, LARGEST_ON_AN_ACCELERATOR])
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    for earlier in given.folder.glob("case-*.json"):
        earlier.unlink()
    for size in given.batch_sizes:
        with tempfile.TemporaryDirectory(prefix="freshrank-bench-") as scratch, tf.device("CPU"):
            _prepare(given.folder, Path(scratch), size)
    if (size := sum(path.stat().st_size for path in given.folder.iterdir())) > MOST_BYTES:
        raise SystemExit(f"{given.folder} has {size:,} bytes, and may have {MOST_BYTES:,}. Take smaller batches.")
    print(f"{given.folder} is ready, with {size:,} bytes.")


def _prepare(folder: Path, scratch: Path, size: int) -> None:
    part = make_part(scratch, 0, STEPS * size, 2)
    specs = {"float32": SPEC, "bfloat16": SPEC.model_copy(update={"train": Train(mixed_precision=True)})}
    models = {name: Ours(scratch / name, scratch, part.slices, [], spec=spec) for name, spec in specs.items()}
    trainer, key_map = models["float32"].trainer, models["float32"].table.key_map
    table = starting_table(key_map.rows, trainer.optimizer.initial_accumulators)
    read = partial(input_pipeline(SCHEMA, 1).batches, scratch, key_map=key_map, size=size)
    batches = list(read(part.slices))
    for precision, model in models.items():
        model.trainer.compiled = True
        model.trainer.load(Rows(*table.values()))
        steps = model.trainer.steps
        assert isinstance(steps, CompiledSteps)
        # The largest batch comes first, so that all fit one shape.
        example = steps.fixed(max(batches, key=lambda batch: len(batch.inputs.rows)), size)
        fixed, repeated = [steps.fixed(batch, size) for batch in batches], iter(read(part.slices * TIMES_READ))
        started = time.process_time()
        fed = sum(float(steps.fixed(batch, size).samples) for batch in repeated) / (time.process_time() - started)
        Case(size, precision, *_exported(model.trainer, steps, example), key_map.rows, fed).write(folder)
    stacked = dict(zip(BATCH_ARRAYS, map(np.stack, zip(*map(tf.nest.flatten, fixed), strict=True)), strict=True))
    start = {name: variable.numpy() for name, variable in _named_state(trainer).items() if name not in table}
    start["initial_accumulators"] = trainer.optimizer.initial_accumulators
    train = trainer.optimizer.train
    start |= {"rate": dense_rate(train.learning_rate, float(size)), "table_rate": train.embedding_rate}
    start |= {"wide_gain": trainer.ranker.wide_gain}
    Workload(stacked, start, _on_the_cpu(trainer, batches)).write(folder, size)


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
    trainer: Trainer, steps: CompiledSteps, batch: TrainingBatch
) -> tuple[str, list[str], list[str], list[str]]:
    """Return the program, and the names of the arrays and the variables that it takes, and of those that it returns."""
    # An empty array is compiled in as a constant.
    arrays = [name for name, array in zip(BATCH_ARRAYS, tf.nest.flatten(batch), strict=True) if 0 not in array.shape]
    names = {id(variable.handle): name for name, variable in _named_state(trainer).items()}
    state = [names[id(handle)] for handle in steps.program.get_concrete_function(batch).captured_inputs]
    text = steps.program.experimental_get_compiler_ir(batch)(stage="stablehlo")
    # Each updated variable's output is declared to reuse its argument's buffer.
    updated = [state[int(number) - len(arrays)] for number in re.findall(r"parameter_number = (\d+)", text)]
    # A GPU plugin is handed pure StableHLO, which has no copy. Converting to the same type does as well.
    return text.replace("mhlo.copy", "stablehlo.convert"), arrays, state, updated


def _on_the_cpu(trainer: Trainer, batches: list[Batch]) -> dict[str, np.ndarray]:
    """Learn the batches with the uncompiled step, which pads nothing.

    The table is noted after the first step. Later, rounding has tipped some ReLUs, and the difference feeds itself.
    """
    step, table = Step(trainer.ranker, trainer.optimizer, on_plain_cpu=True), trainer.ranker.table.values
    used = batches[0].inputs.rows.numpy()
    # With the last row, which the padding must leave as it is.
    rows = np.append(used[:: max(len(used) // CHECKED_ROWS, 1)], len(table.numpy()) - 1)
    losses, values = zip(*((step.take(TrainingBatch.of(b)), tf.gather(table, rows)) for b in batches), strict=True)
    return {"losses": np.array(losses), "rows": rows, "values": values[0].numpy()}


if __name__ == "__main__":
    main()
