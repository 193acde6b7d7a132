"""A trained model on disk, as plain NumPy arrays beside a description."""

from pathlib import Path

import numpy as np

from freshrank.errors import PermanentError, gist
from freshrank.records.schema import Schema
from freshrank.spec import Model
from freshrank.storage import Document
from freshrank_models.key_map import KeyMap
from freshrank_models.ranker import Ranker


class Description(Document):
    columns: Schema
    model: Model


def save(ranker: Ranker, folder: Path) -> None:
    np.save(folder / "keys.npy", ranker.key_map.keys)
    np.save(folder / "table.npy", ranker.table.numpy())
    np.savez(folder / "dense.npz", *(variable.numpy() for variable in ranker.dense_state))
    Description(columns=ranker.schema, model=ranker.model).write(folder / "model.json")


def load(folder: Path) -> Ranker:
    description = Description.read(folder / "model.json")
    try:
        key_map = KeyMap(description.columns.fields, np.load(folder / "keys.npy"))
        ranker = Ranker(description.columns, description.model, key_map, np.load(folder / "table.npy"))
        with np.load(folder / "dense.npz") as dense:
            for position, variable in enumerate(ranker.dense_state):
                variable.assign(dense[f"arr_{position}"])
    except Exception as error:
        raise PermanentError(f"The checkpoint {folder} is damaged ({gist(error)}). Restore it.") from None
    return ranker
