"""Saves and loads checkpoints: the weights and the optimiser's state as named NumPy arrays, with a description."""

import errno
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from freshrank.errors import DamagedError, FreshrankError, error_summary
from freshrank.records.key_counts import KeyCounts, write_counts
from freshrank.records.schema import Schema
from freshrank.spec import Model, Precision, Train
from freshrank.storage.documents import Document, Json
from freshrank_models.distributed.workers import WorkerGroup
from freshrank_models.embedding.sharding import all_counts, all_rows, copy_share, key_range
from freshrank_models.embedding.table import DiskTable, FloatTable, Int8Table, KeyMap
from freshrank_models.ranker import Ranker
from freshrank_models.training.step import adam_names
from freshrank_models.training.trainer import Trainer

COUNTS = "counts.parquet"
# Format 1 stored the weights of these parts by position, in this order. The first release had no curves.
_BY_POSITION = ("mean", "deviation", "bias", "slopes", "network", "attention", "informed", "rates", "curves")
_NETWORK_PARTS_BY_POSITION = {"stack", "crosses", "deep", "head", "levels", "towers"}


class Description(Document):
    format: int = 2
    columns: Schema
    model: Model
    by_position: bool = False  # whether the arrays beside it lack their names

    @classmethod
    def upgrade(cls, content: Json) -> Json:
        return content | {"by_position": True}


def save(trainer: Trainer, folder: Path) -> None:
    """Write the dense weights and Adam's state. The table is trained in this folder, or added by `collect_table`."""
    ranker = trainer.ranker
    for file, variables in (("dense.npz", ranker.weights), ("adam.npz", trainer.optimizer.adam_state)):
        np.savez(folder / file, **{name: variable.numpy() for name, variable in variables.items()})
    Description(columns=ranker.schema, model=ranker.architecture).write(folder / "model.json")


def load(folder: Path, precision: Precision = "float32") -> Ranker:
    """Load a model for scoring or export, with the whole table in the host's memory."""
    with _reading(folder), tf.device("CPU"):
        ranker, table = _open(folder)
        form = Int8Table if precision == "int8" else FloatTable
        ranker.key_map, ranker.table = table.key_map, form(table.values(), ranker.architecture.vector_width)
    return ranker


def resume(folder: Path, train: Train = Train(), workers: WorkerGroup = WorkerGroup()) -> tuple[Trainer, DiskTable]:
    with _reading(folder):
        ranker, table = _open(folder, train)
        trainer = Trainer(ranker, train, workers)
        stored = _arrays(folder / "adam.npz")
        if Description.read(folder / "model.json").by_position:
            names = names_by_position(ranker, ranker.trainable_weights, len(stored) // 2)
            stored = dict(zip(adam_names(names), stored.values(), strict=True))
        restore(trainer.optimizer.adam_state, stored)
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


def _open(folder: Path, train: Train | None = None) -> tuple[Ranker, DiskTable]:
    description = Description.read(folder / "model.json")
    ranker = Ranker(description.columns, description.model, train)
    table = DiskTable.open(folder, description.columns.fields)
    stored = _arrays(folder / "dense.npz")
    if description.by_position:
        stored = dict(zip(names_by_position(ranker, ranker.weights, len(stored)), stored.values(), strict=True))
    if train is None:
        require_trained(ranker, stored)
    restore(ranker.weights, stored)
    table.read(np.array(range(table.key_map.rows)[-1:], np.int64))  # Fails if a file is cut short.
    return ranker, table


def restore(variables: Mapping[str, tf.Variable], stored: Mapping[str, NDArray[Any]]) -> None:
    """Assign the stored arrays by name. A variable that was not stored, such as a new head's, keeps its value."""
    if unknown := stored.keys() - variables.keys():
        raise ValueError(f"the model has no weight named {min(unknown)}")
    for name, array in stored.items():
        variables[name].assign(array)


def require_trained(ranker: Ranker, stored: Collection[str]) -> None:
    """A layer that a custom network has gained since would score with its random weights."""
    network = (name for name in ranker.weights if name.startswith("network/"))
    if ranker.architecture.kind == "custom" and (untrained := set(network) - set(stored)):
        raise ValueError(f"the network's weight {min(untrained)} was not trained")


def names_by_position(ranker: Ranker, names: Iterable[str], count: int) -> list[str]:
    """Name the `count` weights that format 1 stored in a row. Parts that the ranker has gained since are left out."""

    def was_stored(part: str, inner: str = "", *_: str) -> bool:
        is_built_in = part == "network" and ranker.architecture.kind != "custom"
        return inner in _NETWORK_PARTS_BY_POSITION if is_built_in else part in _BY_POSITION

    old = [name for name in names if was_stored(*name.split("/"))]
    old.sort(key=lambda name: _BY_POSITION.index(name.split("/")[0]))
    if count not in (len(old), len(old) - bool(ranker.curves)):
        raise ValueError(f"it has {count} weights, and the model has {len(old)}")
    return old[:count]


def _arrays(path: Path) -> dict[str, NDArray[Any]]:
    with np.load(path) as stored:
        return dict(stored)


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
