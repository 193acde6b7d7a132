"""Saves and loads checkpoints: the weights and the optimiser's state as NumPy arrays, with a JSON description."""

import errno
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import tensorflow as tf

from freshrank.errors import DamagedError, FreshrankError, error_summary
from freshrank.records.key_counts import KeyCounts, write_counts
from freshrank.records.schema import Schema
from freshrank.spec import Model, Precision, Train
from freshrank.storage.documents import Document
from freshrank_models.distributed.workers import WorkerGroup
from freshrank_models.embedding.device_table import FloatTable, Int8Table
from freshrank_models.embedding.disk_table import DiskTable
from freshrank_models.embedding.key_map import KeyMap
from freshrank_models.embedding.sharding import all_counts, all_rows, copy_share, key_range
from freshrank_models.networks.ranker import Ranker
from freshrank_models.training.optimizer import BETAS
from freshrank_models.training.trainer import Trainer

COUNTS = "counts.parquet"


class Description(Document):
    columns: Schema
    model: Model


def save(trainer: Trainer, folder: Path) -> None:
    """Write the dense weights and Adam's state. The table is trained in this folder, or added by `collect_table`."""
    ranker = trainer.ranker
    np.savez(folder / "dense.npz", *(variable.numpy() for variable in ranker.dense_state))
    np.savez(folder / "adam.npz", *(variable.numpy() for variable in trainer.optimizer.adam_state))
    Description(columns=ranker.schema, model=ranker.model).write(folder / "model.json")


def load(folder: Path, precision: Precision = "float32") -> Ranker:
    """Load a model for scoring or export, with the whole table in the host's memory."""
    with _reading(folder), tf.device("CPU"):
        ranker, table = _open(folder)
        form = Int8Table if precision == "int8" else FloatTable
        ranker.key_map, ranker.table = table.key_map, form(table.values(), ranker.model.vector_width)
    return ranker


def resume(folder: Path, train: Train = Train(), workers: WorkerGroup = WorkerGroup()) -> tuple[Trainer, DiskTable]:
    with _reading(folder):
        ranker, table = _open(folder, train)
        trainer = Trainer(ranker, train, workers)
        _assign(trainer.optimizer.adam_state, folder / "adam.npz", len(BETAS) * len(ranker.optional_state))
    return trainer, table


def load_counts(folder: Path, workers: WorkerGroup = WorkerGroup()) -> KeyCounts:
    """Read the counts of the keys that this worker owns."""
    with _reading(folder):
        return KeyCounts.read_range(folder / COUNTS, *key_range(workers.rank, workers.size))


def take_share(whole: DiskTable, folder: Path, workers: WorkerGroup) -> DiskTable:
    """Copy this worker's share of a checkpoint's table and key counts into `folder`."""
    share = copy_share(whole, folder, workers)
    load_counts(whole.folder, workers).write(folder / COUNTS)
    return share


def collect_table(share: DiskTable, folder: Path, workers: WorkerGroup) -> None:
    """Join all workers' shares of the table and of the key counts, in the first worker's `folder`.

    A checkpoint is thus the same however many workers made it. A lone worker's table is already in place.
    """
    if workers.size == 1:
        return
    key_map = KeyMap(share.key_map.fields, workers.collect(share.key_map.keys))
    rows, counts = all_rows(share, workers), all_counts(KeyCounts.read(share.folder / COUNTS), workers)
    if workers.rank == 0:
        DiskTable.from_chunks(folder, key_map, share.width, rows)
        write_counts(counts, folder / COUNTS)
    else:
        deque(chain(rows, counts), maxlen=0)


def _open(folder: Path, train: Train = Train()) -> tuple[Ranker, DiskTable]:
    description = Description.read(folder / "model.json")
    ranker = Ranker(description.columns, description.model, train)
    table = DiskTable.open(folder, description.columns.fields)
    _assign(ranker.dense_state, folder / "dense.npz", len(ranker.optional_state))
    table.read(np.array(range(table.key_map.rows)[-1:], np.int64))  # Fails if a file is cut short.
    return ranker, table


def _assign(variables: list[tf.Variable], path: Path, optional: int) -> None:
    with np.load(path) as stored:
        required = variables[: len(variables) - optional]
        for variable, name in zip(required if len(stored) == len(required) else variables, stored.files, strict=True):
            variable.assign(stored[name])


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, EOFError, IndexError, BadZipFile) as error:
        if getattr(error, "errno", None) not in (None, errno.ENOENT, errno.EINVAL):
            raise FreshrankError(f"Cannot use {folder}: {error_summary(error)}. Check its disk.") from None
        raise DamagedError(
            f"The checkpoint {folder} is damaged, or does not fit its network ({error_summary(error)})."
        ) from None
