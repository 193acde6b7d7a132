"""Scores rows with an export. Each registered model has a copy of this file, so it must not import freshrank."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

# An export limits the items that the lists of one request may have.
ROWS_A_CALL = 500


class Export:
    def __init__(self, folder: str | Path) -> None:
        import tensorflow as tf

        self.outputs: list[str] = json.loads(Path(folder, "assets.extra/freshrank.json").read_text("utf-8"))["outputs"]
        self._session = tf.compat.v1.Session(graph=tf.Graph(), config=tf.compat.v1.ConfigProto(device_count={"GPU": 0}))
        with self._session.graph.as_default():
            loaded = tf.compat.v1.saved_model.loader.load(self._session, ["serve"], str(folder))
        self._signature, self._string = loaded.signature_def["serving_default"], tf.string.as_datatype_enum

    def scores(self, columns: Mapping[str, Sequence[Any]]) -> dict[str, list[float]]:
        """Score rows that are given as a list for each input, with None for what is missing."""
        feeds = {each.name: self._array(each, columns[name]) for name, each in self._signature.inputs.items()}
        found: dict[str, list[float]] = {label: [] for label in self.outputs}
        for start in range(0, len(next(iter(feeds.values()))), ROWS_A_CALL):
            some = {name: values[start : start + ROWS_A_CALL] for name, values in feeds.items()}
            scores = self._session.run({label: self._signature.outputs[label].name for label in found}, some)
            for label, own in found.items():
                own += scores[label].tolist()
        return found

    def predict(self, model_input: Any, params: Any = None) -> Any:
        """MLflow calls this with a data frame that it has checked against the signature."""
        import pandas as pd

        known = model_input.astype(object).where(model_input.notna(), None)
        return pd.DataFrame(self.scores({name: known[name].tolist() for name in known}), model_input.index, dtype=float)

    def _array(self, wanted: Any, values: Sequence[Any]) -> Any:
        if wanted.dtype == self._string:
            return np.array(["" if value is None else value for value in values], object)
        missing = np.full([dimension.size for dimension in wanted.tensor_shape.dim[1:]], np.nan)
        with np.errstate(over="ignore"):
            return np.array([missing if value is None else value for value in values], np.float32)


def _load_pyfunc(path: str) -> Export:
    return Export(path)
