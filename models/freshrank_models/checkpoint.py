"""A trained model on disk, with all that it takes to go on training it: NumPy arrays beside a description."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from freshrank.errors import PermanentError, gist
from freshrank.records.key_counts import KeyCounts
from freshrank.records.schema import Schema
from freshrank.spec import Model
from freshrank.storage import Document
from freshrank_models.key_map import KeyMap
from freshrank_models.ranker import Ranker
from freshrank_models.trainer import Trainer


class Description(Document):
    columns: Schema
    model: Model


def save(trainer: Trainer, counts: KeyCounts, folder: Path) -> None:
    ranker = trainer.ranker
    np.save(folder / "keys.npy", ranker.key_map.keys)
    np.save(folder / "table.npy", ranker.table.numpy())
    np.save(folder / "squared_gradients.npy", trainer.squared_gradients())
    np.savez(folder / "dense.npz", *(variable.numpy() for variable in ranker.dense_state))
    np.savez(folder / "adam.npz", *(variable.numpy() for variable in trainer.adam_state))
    counts.write(folder / "counts.parquet")
    Description(columns=ranker.schema, model=ranker.model).write(folder / "model.json")


def load(folder: Path) -> Ranker:
    """For scoring."""
    with _reading(folder):
        return _ranker(folder, load_key_map(folder), np.load(folder / "table.npy"))


def resume(folder: Path, key_map: KeyMap, sources: NDArray[np.int64], is_new: NDArray[np.bool_]) -> Trainer:
    """For training. Each row of `key_map` copies its source row, and its optimiser state too unless it is new."""
    with _reading(folder):
        ranker = _ranker(folder, key_map, np.load(folder / "table.npy", mmap_mode="r")[sources])
        squares = np.load(folder / "squared_gradients.npy", mmap_mode="r")[sources]
        squares[is_new] = 0
        trainer = Trainer(ranker, squares)
        _assign(trainer.adam_state, folder / "adam.npz")
    return trainer


def load_key_map(folder: Path) -> KeyMap:
    with _reading(folder):
        return KeyMap(Description.read(folder / "model.json").columns.fields, np.load(folder / "keys.npy"))


def load_counts(folder: Path) -> KeyCounts:
    with _reading(folder):
        return KeyCounts.read(folder / "counts.parquet")


def _ranker(folder: Path, key_map: KeyMap, table: NDArray[np.float32]) -> Ranker:
    description = Description.read(folder / "model.json")
    ranker = Ranker(description.columns, description.model, key_map, table)
    _assign(ranker.dense_state, folder / "dense.npz")
    return ranker


def _assign(variables: list[tf.Variable], path: Path) -> None:
    with np.load(path) as stored:
        for variable, name in zip(variables, stored.files, strict=True):
            variable.assign(stored[name])


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, EOFError, IndexError, BadZipFile) as error:
        raise PermanentError(
            f"The checkpoint {folder} is damaged, or does not fit its network ({gist(error)}). Restore it."
        ) from None
