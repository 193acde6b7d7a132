"""The extract stage against a Spark job that writes one Example a row, in one warm session."""

import shutil
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from uuid import uuid4

from pyspark.sql import Row

from benchmarks.examples import example
from benchmarks.race import Figures, Rounds, per_second, race
from benchmarks.workload import DAY, Scale
from freshrank.settings import Settings
from freshrank.spec import Spec
from freshrank.spec.loading import load_spec
from freshrank_jobs.context import Context
from freshrank_jobs.simulate import Workload
from freshrank_jobs.simulate.write import simulate
from freshrank_jobs.spark import local_session
from freshrank_jobs.stages.extract import extract


def run(folder: Path, scale: Scale) -> Rounds:
    """The baseline is given fewer rows, since it has no fixed cost to spread and would take most of an hour."""
    rows, fewer = scale.rows(10_000_000), scale.rows(100_000)
    by_day = load_spec(simulate(folder / "all", Workload.REFERENCE, "reference", [DAY], rows, 0))
    flat = by_day.model_copy(update={"logs": by_day.logs.model_copy(update={"path": f"{folder}/all/logs/dt={DAY}"})})
    simulate(folder / "fewer", Workload.REFERENCE, "reference", [DAY], fewer, 0)
    settings = Settings(home=folder / "home")
    spark = local_session(settings, input_bytes=1 << 30)
    sample = spark.read.parquet(str(folder / "fewer/logs")).repartition(spark.sparkContext.defaultParallelism)

    def ours(spec: Spec) -> Figures:
        shutil.rmtree(settings.storage, ignore_errors=True)
        return {"speed": per_second(rows, lambda: extract(Context(settings, spec, DAY)))}

    def by_row() -> Figures:
        return {"speed": per_second(fewer, lambda: sample.foreachPartition(partial(_write_examples, folder)))}

    by_row()  # Loads TensorFlow in the workers.
    contenders = {"freshrank": partial(ours, by_day), "freshrank, without {day}": partial(ours, flat)}
    return race(contenders | {"one Example a row": by_row}, scale.rounds)


def _write_examples(folder: Path, rows: Iterable[Row]) -> None:
    import tensorflow as tf

    with tf.io.TFRecordWriter(str(folder / f"{uuid4().hex}.tfrecord.gz"), "GZIP") as writer:
        for row in rows:
            writer.write(example(row.asDict()))
