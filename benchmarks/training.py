"""Training from gzip records against stock Keras from memory, side by side. Run it with `make bench`."""

import argparse
import ctypes
import json
import os
import platform
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.stock_keras import StockKeras
from benchmarks.workload import BATCH_SIZE, SCHEMA, every_key, make_part
from freshrank.metrics import auc
from freshrank.records.moments import Moments
from freshrank.spec import Model
from freshrank_models import passes
from freshrank_models.ranker import Ranker
from freshrank_models.trainer import Trainer


def keep_freed_memory() -> None:
    """Adam makes table-sized temporaries. Where page faults are dear, they halve the baseline's speed unless
    the allocator is told to keep what is freed. That flatters us, so it is told."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max, arena_max = -1, -4, -8
        for option, value in ((trim_threshold, 2**31 - 1), (mmap_max, 0), (arena_max, 1)):
            ctypes.CDLL(None).mallopt(option, value)


def compare(records: Path, rows: int, rounds: int) -> dict[str, object]:
    train, holdout = make_part(records, 0, rows), make_part(records, 1, rows // 8)
    moments = Moments.merge(shard.moments for shard in train.slices[0].shards)
    rate = train.rows["clicked"].to_numpy().mean(keepdims=True)
    ours = Trainer(Ranker.untrained(SCHEMA, Model(), every_key(), moments, rate))
    stock = StockKeras(train.rows, Model())
    contenders: dict[str, Callable[[], object]] = {
        "freshrank": lambda: passes.learn(ours, records, train.slices, BATCH_SIZE),
        "stock_keras": stock.learn,
    }

    # The first pass traces the graphs, so it is not timed. It is the one that accuracy is taken from.
    for learn in contenders.values():
        learn()
    labels, scores, _ = passes.score(ours.ranker, records, holdout.slices)
    truth = holdout.rows["clicked"].to_numpy()
    aucs = {
        "freshrank": auc(labels[:, 0], scores[:, 0]),
        "stock_keras": auc(truth, stock.score(holdout.rows)),
        "best_possible": auc(truth, holdout.rows["p_click"].to_numpy()),
    }

    speeds: dict[str, list[int]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, learn in contenders.items():
            started = time.perf_counter()
            learn()
            speeds[name].append(round(rows / (time.perf_counter() - started)))
    medians = {name: statistics.median(values) for name, values in speeds.items()}
    return {
        "machine": f"{os.cpu_count()} cores, {platform.machine()}, on {ours.ranker.table.device.split(':', 4)[-1]}",
        "rows": rows,
        "table_rows": ours.ranker.key_map.rows,
        "samples_per_second": speeds,
        "median_samples_per_second": medians,
        "ratio": round(medians["freshrank"] / medians["stock_keras"], 2),
        "holdout_auc": {name: round(value, 4) for name, value in aucs.items()},
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=200 * BATCH_SIZE)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(compare(Path(folder), arguments.rows, arguments.rounds), indent=2))
