"""Wide & Deep as it is usually written: one `Embedding` a feature, Adam, and `fit` on arrays in memory."""

import keras
import numpy as np
import pyarrow as pa

from benchmarks.workload import BATCH_SIZE
from freshrank.metrics import Array
from freshrank.spec import Model
from freshrank_jobs.simulate.reference import NUMERIC, VALUES


class StockKeras:
    def __init__(self, train: pa.Table, shape: Model) -> None:
        keras.utils.set_random_seed(0)
        self._inputs, self._labels = _arrays(train), train["clicked"].to_numpy().astype(np.float32)
        ids = {name: keras.Input((), dtype="int32", name=name) for name in VALUES}
        numbers = keras.Input((len(NUMERIC),), name="numbers")
        # A row's last entry is its wide weight. A second `Embedding` for each feature would be slower.
        rows = [keras.layers.Embedding(size, shape.embedding_dim + 1)(ids[name]) for name, size in VALUES.items()]
        weights = [row[:, -1:] for row in rows]
        deep = keras.layers.Concatenate()([*(row[:, :-1] for row in rows), numbers])
        for width in shape.hidden:
            deep = keras.layers.Dense(width, "relu")(deep)
        logit = keras.layers.Add()([*weights, keras.layers.Dense(1)(numbers), keras.layers.Dense(1)(deep)])
        self._model = keras.Model({**ids, "numbers": numbers}, logit)
        self._model.compile("adam", keras.losses.BinaryCrossentropy(from_logits=True))

    def learn(self) -> None:
        self._model.fit(self._inputs, self._labels, batch_size=BATCH_SIZE, shuffle=False, verbose=0)

    def score(self, rows: pa.Table) -> Array:
        return np.asarray(self._model.predict(_arrays(rows), batch_size=BATCH_SIZE, verbose=0)[:, 0])


def _arrays(rows: pa.Table) -> dict[str, Array]:
    """Ids are indices already and numbers are scaled already, and none of that is timed."""
    logs = np.log1p(np.column_stack([rows[name].to_numpy() for name in NUMERIC]))
    ids = {name: rows[name].to_numpy().astype(np.int32) for name in VALUES}
    return {**ids, "numbers": (logs - logs.mean(0)) / logs.std(0)}
