"""Scores rows with an export. Each registered model has a copy of this file and of the client's that it imports."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from freshrank_client.transport import Input, Signature
from freshrank_client.version import DEFAULT, REQUEST_TIME, Candidates, Version

# These keep a call within an export's limits on its rows, its lists' items and its text.
ROWS_A_CALL, CHARACTERS_A_CALL = 500, 900_000
Columns = Mapping[str, Sequence[Any]]


class Export:
    def __init__(self, folder: str | Path) -> None:
        import tensorflow as tf

        self._session = tf.compat.v1.Session(graph=tf.Graph(), config=tf.compat.v1.ConfigProto(device_count={"GPU": 0}))
        with self._session.graph.as_default():
            self._tensors = tf.compat.v1.saved_model.loader.load(self._session, ["serve"], str(folder)).signature_def
        signatures = {
            name: Signature({key: Input(tensor.dtype == tf.string) for key, tensor in signature.inputs.items()}, [])
            for name, signature in self._tensors.items()
        }
        description = json.loads(Path(folder, "assets.extra/freshrank.json").read_text("utf-8"))
        self._version = Version(0, signatures, description)

    def scores(self, inputs: Columns, signature: str = DEFAULT) -> dict[str, list[float]]:
        """Score any number of rows. Each input has its values as a request carries them."""
        tensors, wanted = self._tensors[signature], self._version.signatures[signature].inputs
        scores: dict[str, list[float]] = {label: [] for label in self._version.labels}
        for call in calls(inputs):
            with np.errstate(over="ignore"):
                feeds = {
                    tensor.name: np.array(call[name], object if wanted[name].is_text else np.float32)
                    for name, tensor in tensors.inputs.items()
                }
            outputs = self._session.run({label: tensors.outputs[label].name for label in scores}, feeds)
            for label in scores:
                scores[label] += outputs[label].tolist()
        return scores

    def predict(self, model_input: Any, params: Any = None) -> Any:
        """MLflow calls this with a data frame, which has only the columns of the model's signature."""
        import pandas as pd
        from mlflow.exceptions import MlflowException

        try:
            rows = self._as_rows(model_input)
            request = self._version.request({}, Candidates(rows))
        except ValueError as error:  # The scoring server shows the message of no other kind of error.
            raise MlflowException.invalid_parameter_value(str(error)) from None
        scores = self.scores(request.inputs, request.signature)
        return pd.DataFrame(scores, rows.index, dtype=float)

    def _as_rows(self, frame: Any) -> Any:
        import pandas as pd

        version, description = self._version, self._version.description
        time_column = description.get("logged", {}).get("time_column")
        for alias, column in aliases(description["inputs"], time_column).items():
            if alias in frame and (column not in frame or frame[column].isna().all()):
                frame = frame.drop(columns=column, errors="ignore").rename(columns={alias: column})
        if version.time_input and version.time_input not in frame:
            raise ValueError(f"The model needs {REQUEST_TIME}. Pass each row's time, or None for the present.")
        # MLflow makes one row of a mapping whose columns are all lists of text.
        singles = (version.taken & set(frame)) - {*description["separators"], *description.get("vectors", {})}
        if len(frame) == 1 and singles and all(isinstance(cell, list) for cell in frame.iloc[0]):
            return pd.DataFrame(frame.iloc[0].to_dict())
        return frame


def aliases(inputs: Mapping[str, str], time_column: str | None) -> dict[str, str]:
    """Map the other names under which a data frame may have a column to that column."""
    others = {name: column for column, name in inputs.items() if name != column}
    return others | ({time_column: REQUEST_TIME} if time_column and time_column not in inputs else {})


def calls(inputs: Columns) -> Iterator[dict[str, Sequence[Any]]]:
    """Divide the rows among requests that an export accepts. An input with one value keeps it for all rows."""
    lengths = [len(values) for values in inputs.values()]
    characters = np.zeros(max(lengths) if min(lengths) else 0, np.int64)
    for values in inputs.values():
        if len(characters) and isinstance(values[0], str):
            characters += np.fromiter(map(len, values), np.int64)
    for span in spans_of_calls(characters):
        yield {name: values if len(values) == 1 else values[span] for name, values in inputs.items()}


def spans_of_calls(characters: np.ndarray) -> Iterator[slice]:
    """Given the length of each row's texts, yield the rows of each call."""
    start = 0
    while start < len(characters):
        fitting = np.searchsorted(np.cumsum(characters[start : start + ROWS_A_CALL]), CHARACTERS_A_CALL)
        yield slice(start, start := start + max(int(fitting), 1))


def _load_pyfunc(path: str) -> Export:
    return Export(path)
